// Filters each table of predictions by its search box, ignoring case and diacritics, and by "Mistakes only".
for (const section of document.querySelectorAll(".predictions")) {
  const [search, mistakesOnly] = section.querySelectorAll("input");
  const normalize = (text) => text.normalize("NFKD").replace(/[\p{M}\u0640]/gu, "").toLowerCase();
  const rows = [...section.querySelectorAll("tbody tr")].map((row) => [row, normalize([...row.cells].slice(1).map((cell) => cell.textContent).join("\n"))]);
  const update = () => {
    const query = normalize(search.value);
    let visibleCount = 0;
    for (const [row, text] of rows) {
      row.hidden = !text.includes(query) || (mistakesOnly.checked && !row.classList.contains("wrong"));
      visibleCount += !row.hidden;
    }
    section.querySelector("output").textContent = `${visibleCount} of ${rows.length}`;
  };
  search.addEventListener("input", update);
  mistakesOnly.addEventListener("change", update);
  update();
}
