for (const list of document.querySelectorAll(".list")) {
  const input = list.querySelector("input");
  const body = list.querySelector("tbody");
  const rows = [...body.rows, ...list.querySelector("template").content.children];
  const maxRowCount = Number(list.dataset.maxRowCount);
  let texts;
  input.hidden = false;
  input.addEventListener("input", () => {
    texts ??= rows.map((row) => [...row.cells].map((cell) => cell.textContent).join("\n").toLowerCase());
    const words = input.value.toLowerCase().split(/\s+/);
    const matches = rows.filter((_, index) => words.every((word) => texts[index].includes(word)));
    body.replaceChildren(...matches.slice(0, maxRowCount));
    const limit = matches.length > maxRowCount ? `, showing ${maxRowCount.toLocaleString("en")}` : "";
    list.querySelector("output").value =
      `${matches.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")} rows${limit}`;
  });
}
