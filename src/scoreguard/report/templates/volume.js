const [volume, prevalence] = document.querySelectorAll("#traffic input");

function fill() {
  const isValid = volume.checkValidity() && prevalence.checkValidity();
  const attacks = (volume.valueAsNumber * prevalence.valueAsNumber) / 100;
  for (const row of document.querySelectorAll("tr[data-caught]")) {
    const caught = attacks * row.dataset.caught;
    const flags = caught + (volume.valueAsNumber - attacks) * row.dataset.fpr;
    const figures = [[flags, "decimal"], [caught / flags, "percent"], [attacks - caught, "decimal"]];
    row.querySelectorAll("output").forEach((cell, place) => {
      const [value, style] = figures[place];
      const options = { style, maximumSignificantDigits: 3 };
      cell.value = isValid && Number.isFinite(value) ? value.toLocaleString("en", options) : "n/a";
    });
  }
}

for (const input of [volume, prevalence]) input.addEventListener("input", fill);
fill();
