// Asks for the first view's answers while the other scripts load. A large study takes as long as they do.

import { follow, takeToken } from "./feeds.js";
import { address, here } from "./place.js";

export function earlyNeeds({ parts: [section, namespace, name] }) {
  return section === "studies" && name ? { study: address(["namespaces", namespace, "studies", name]) } : {};
}

takeToken();
follow({ about: "/about", ...earlyNeeds(here()) });

// Chromium drops every request, even to loopback, when one of the machine's addresses changes, as it does when a
// container starts. A script that is lost so leaves the page blank, and only a reload asks for it again.
const reloaded = performance.getEntriesByType("navigation")[0]?.type === "reload";
if (!reloaded) addEventListener("load", () => import("./main.js").catch(() => location.reload()));
