import { Database, Link, Moon, Sun } from "lucide-preact";
import type { ComponentChildren } from "preact";
import { useErrorBoundary } from "preact/hooks";
import { useLocation } from "preact-iso/router";
import { linkWithToken, useSite } from "../api";
import icon from "../icon.svg";
import { Dark, useThemeChoice } from "../theme";
import { Copy } from "./controls";
import { Notice } from "./messages";

export function Shell({ children }: { children: ComponentChildren }) {
  const site = useSite();
  const { path } = useLocation();
  const [isDark, toggleTheme] = useThemeChoice();
  const [error] = useErrorBoundary();
  const section = path.startsWith("/search") ? "/searches" : path === "/compare" ? path : "/";
  const links = { "/": "Runs", "/searches": "Searches", "/compare": "Compare" };
  return (
    <Dark.Provider value={isDark}>
      <header class="top">
        <a class="brand" href="/" aria-label="det-lite">
          <img src={icon} alt="" width="24" height="24" />
          <span>det-lite</span>
        </a>
        <nav aria-label="Sections">
          {Object.entries(links).map(([href, label]) => (
            <a key={href} href={href} aria-current={href === section ? "page" : undefined}>
              {label}
            </a>
          ))}
        </nav>
        <span class="storage" title={site?.storage}>
          <Database />
          <span>{site?.storage}</span>
        </span>
        {site?.read_only && <span class="tag">read-only</span>}
        <Copy text={linkWithToken} label="Copy a link to this view, with the token" icon={Link} />
        <button
          type="button"
          class="icon"
          onClick={toggleTheme}
          title="Switch theme"
          aria-label="Switch theme"
        >
          {isDark ? <Sun /> : <Moon />}
        </button>
      </header>
      <main>
        {error ? <Notice>{`This view failed. Reload the page to go on. ${error}`}</Notice> : children}
      </main>
      <footer>
        det-lite {site?.version} · <a href="/assets/licenses.txt">Licences</a>
      </footer>
    </Dark.Provider>
  );
}
