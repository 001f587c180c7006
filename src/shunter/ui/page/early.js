// Asks for the first view's answers while the other scripts load. A large study takes as long as they do.

import { follow, takeToken } from "./feeds.js";
import { address, here } from "./place.js";

export function earlyNeeds({ parts: [section, namespace, name] }) {
  return section === "studies" && name ? { study: address(["namespaces", namespace, "studies", name]) } : {};
}

takeToken();
follow({ about: "/about", ...earlyNeeds(here()) });
