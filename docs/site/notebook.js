// Saves a lesson's notebook. A plain link would show it as JSON, since `download` is ignored in a page from a folder.
// The saved copy has no neighbours, so its links are made to lead back to this site.
"use strict";
const RELATIVE_LINK = /\]\(([\w./-]+\.\w+(?:#[\w-]+)?)\)/g;  // to a file, unlike `kernel[1, 8](x)`
document.querySelector("a.notebook")?.addEventListener("click", event => {
  const notebook = JSON.parse(document.getElementById("notebook").textContent);
  const onTheSite = (_, link) => `](${new URL(link.replace(/\.ipynb$/, ".html"), location.href)})`;
  for (const cell of notebook.cells) {
    if (cell.cell_type === "markdown") cell.source = cell.source.replace(RELATIVE_LINK, onTheSite);
  }
  const file = new Blob([JSON.stringify(notebook, null, 1)], { type: "application/x-ipynb+json" });
  event.currentTarget.href = URL.createObjectURL(file);
});
