import { appendFileSync, readFileSync } from "node:fs";
import { defineConfig } from "vite";

const outDir = "../determined_lite/_internal/ui/static";
const licenses = "assets/licenses.txt";

// Vite lists the licences of scripts only.
const fontLicense = {
  name: "font-license",
  writeBundle() {
    const text = readFileSync("node_modules/@fontsource-variable/inter/LICENSE", "utf8");
    appendFileSync(`${outDir}/${licenses}`, `\n## Inter (OFL-1.1)\n\n${text}`);
  },
};

// The build is committed, so that the package installs without Node.js. Its files keep their names.
export default defineConfig({
  plugins: [fontLicense],
  build: {
    outDir,
    emptyOutDir: true,
    assetsInlineLimit: 0,
    modulePreload: false,
    target: ["chrome123", "firefox125", "safari17.5"],
    license: { fileName: licenses },
    rolldownOptions: {
      output: { entryFileNames: "assets/page.js", assetFileNames: "assets/[name][extname]" },
    },
  },
});
