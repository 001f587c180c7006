# What fence.py does, for an image that may have no Python.
set -e
folder=$1 mark=$2 role=$3
copy() { rm -rf "$folder.copy" && cp -RPp "$folder" "$folder.copy"; }
until ls "${mark%/*}" | grep -qxF "${mark##*/}"; do
  if [ "$role" != lead ]; then sleep 1; continue; fi
  if [ -d "$folder" ] && [ ! -d "$mark.old" ]; then
    copy || copy || copy
    mv "$folder" "$mark.old"
  fi
  if [ -d "$folder.copy" ]; then mv "$folder.copy" "$folder"; fi
  : >"$mark"
  rm -rf "$mark.old" || true
done
