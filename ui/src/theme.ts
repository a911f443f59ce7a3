import { createContext } from "preact";
import { useContext, useEffect, useLayoutEffect, useState } from "preact/hooks";

const system = matchMedia("(prefers-color-scheme: dark)");
export const Dark = createContext(false);

/** The theme follows the system until the user chooses the other one. */
export function useThemeChoice(): [boolean, () => void] {
  const read = () => (localStorage.getItem("theme") ?? (system.matches ? "dark" : "light")) === "dark";
  const [isDark, setDark] = useState(read);
  useEffect(() => {
    system.onchange = () => setDark(read());
  });
  useLayoutEffect(() => {
    document.documentElement.dataset.theme = isDark ? "dark" : "light";
  }, [isDark]);
  const toggle = () => {
    if (isDark === system.matches) localStorage.setItem("theme", isDark ? "light" : "dark");
    else localStorage.removeItem("theme");
    setDark(read());
  };
  return [isDark, toggle];
}

// A canvas cannot use the style sheet's variables.
const LIGHT = {
  text: "#6b7080",
  grid: "#eceef2",
  surface: "#ffffff",
  faint: "#b4b9c6",
  bad: "#d92d3f",
  marks: { checkpoint: "#12956a", restart: "#c27100", rewind: "#d92d3f", fork: "#9447d6", rung: "#6b7080" },
  series: [
    "#5457e5",
    "#e8710a",
    "#0e9f8a",
    "#db3a83",
    "#2b9be0",
    "#8a9a10",
    "#9447d6",
    "#a8632b",
    "#d92d3f",
    "#5b6b85",
  ],
};
const DARK: typeof LIGHT = {
  text: "#949aab",
  grid: "#23262f",
  surface: "#16181e",
  faint: "#565c6c",
  bad: "#ff6b78",
  marks: { checkpoint: "#3ecf9a", restart: "#f0ad3d", rewind: "#ff6b78", fork: "#c08cf5", rung: "#949aab" },
  series: [
    "#8c90ff",
    "#ff9d47",
    "#2fd0b7",
    "#ff77b2",
    "#5cc1ff",
    "#c3d445",
    "#c08cf5",
    "#d9a273",
    "#ff6b78",
    "#9fb0cc",
  ],
};

export type Palette = typeof LIGHT;
export const usePalette = (): Palette => (useContext(Dark) ? DARK : LIGHT);
export const seriesColor = ({ series }: Palette, index: number) => series[index % series.length] as string;
