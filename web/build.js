// Bundles the viewer into the Python package, with the licence of the one library that it holds.
import { readFileSync, writeFileSync } from "node:fs";
import { buildSync } from "esbuild";

const folder = "../src/pt2kit/_report/page";

buildSync({
  entryPoints: [
    { in: "src/main.ts", out: "viewer" },
    { in: "src/style/index.css", out: "viewer" },
  ],
  outdir: folder,
  bundle: true,
  minify: true,
  target: ["chrome111", "firefox113", "safari16.4"],
  legalComments: "none",
  banner: { js: "/* Built from web/. Includes dagre and graphlib: see LICENSE-dagre.txt. */" },
});

const licence = readFileSync("node_modules/@dagrejs/dagre/LICENSE", "utf8");
const heading = "The viewer includes @dagrejs/dagre and @dagrejs/graphlib, under this licence.";
writeFileSync(`${folder}/LICENSE-dagre.txt`, `${heading}\n\n${licence}`);
