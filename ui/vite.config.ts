import { defineConfig } from "vite";

// The build is committed, so that the package installs without Node.js. Plain names keep its diffs small.
export default defineConfig({
  build: {
    outDir: "../determined_lite/_internal/ui/static",
    emptyOutDir: true,
    assetsInlineLimit: 0,
    modulePreload: false,
    target: ["chrome123", "firefox125", "safari17.5"],
    license: { fileName: "assets/licenses.txt" },
    rolldownOptions: {
      output: { entryFileNames: "assets/page.js", assetFileNames: "assets/[name][extname]" },
    },
  },
});
