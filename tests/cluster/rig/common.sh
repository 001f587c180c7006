# What the scripts beside this one share. They source it.

controllers=(cpu cpuacct cpuset memory devices freezer blkio pids systemd)

die() { echo "${0##*/}: $*" >&2; exit 1; }

# A pid is recorded with its start time, so a recycled pid is never signalled.
started_at() { sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | awk '$1 != "Z" {print $20}'; }

# In new namespaces: only their own cgroups show, and only their network's settings stay writable.
hide_the_machine() {
  local controller options
  mount -t tmpfs tmpfs /run
  mount -t sysfs -o ro sysfs /sys
  mount -t tmpfs tmpfs /sys/fs/cgroup
  for controller in "${controllers[@]}"; do
    options=$(cut -d: -f2 /proc/self/cgroup | grep -w "$controller")
    mkdir "/sys/fs/cgroup/$controller"
    mount -t cgroup -o "${options/name=/none,name=}" cgroup "/sys/fs/cgroup/$controller"
  done
  mount --bind /proc/sys /proc/sys
  mount --bind /proc/sys/net /proc/sys/net
  mount -o remount,bind,ro /proc/sys
}
