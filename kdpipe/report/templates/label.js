const $ = (id) => document.getElementById(id);
const { saved, classes, earlier, picks } = JSON.parse($("work").textContent);
const STORE = `kdpipe labels ${location.pathname}`;
// By image. They outlive the page, so a round that was never saved goes into the next one's file.
const labels = new Map(stored().filter(([image]) => !earlier.some((row) => row[0] === image)));
let current = Math.max(0, picks.findIndex((pick) => !labels.has(pick.image)));
let isSaved = true;
const hasShortcuts = !classes.some((name) => /^\d/.test(name));

function stored() {
  try {
    return JSON.parse(localStorage.getItem(STORE) ?? "[]").filter(([, label]) => classes.includes(label));
  } catch {
    return []; // the browser forbids storage
  }
}

function choices() {
  const wanted = $("search").value.trim().toLowerCase();
  const ranked = [...new Set([picks[current].guess, ...picks[current].others, ...classes])];
  const found = ranked.filter((name) => name.toLowerCase().includes(wanted));
  return [...new Set([...found.filter((name) => name.toLowerCase() === wanted), ...found])];
}

function show() {
  const pick = picks[current];
  $("picture").src = pick.picture;
  $("name").textContent = `${current + 1} of ${picks.length}: ${pick.image}`;
  const done = picks.filter((each) => labels.has(each.image)).length;
  $("count").textContent = `${done} of ${picks.length} labelled${isSaved ? "" : ", not saved yet"}`;
  $("choices").replaceChildren(...choices().slice(0, 200).map(choiceButton));
  picks.forEach((each, number) => {
    thumbnails[number].className = number === current ? "current" : labels.has(each.image) ? "done" : "";
    thumbnails[number].title = labels.get(each.image) ?? "";
  });
}

function choiceButton(name, number) {
  const button = document.createElement("button");
  const key = document.createElement("kbd");
  key.textContent = hasShortcuts && number < 9 && !$("search").value ? number + 1 : "";
  button.append(key, name);
  button.classList.toggle("chosen", labels.get(picks[current].image) === name);
  button.onclick = () => label(name);
  return button;
}

function go(number) {
  current = Math.min(Math.max(number, 0), picks.length - 1);
  $("search").value = "";
  show();
}

function label(name) {
  name === undefined ? labels.delete(picks[current].image) : labels.set(picks[current].image, name);
  isSaved = false;
  try {
    localStorage.setItem(STORE, JSON.stringify([...labels]));
  } catch {} // leaving the page still asks first
  go(current + (name !== undefined));
}

function save() {
  const rows = [...earlier, ...[...labels].map(([image, name]) => [image, name, "", ""])];
  const used = [0, 1, 2, 3].filter((column) => column < 2 || rows.some((row) => row[column]));
  // A spreadsheet would run these as formulas. kdpipe reads them without the apostrophe.
  const cell = (text) => `"${text.replace(/^(?=[=+@-])(?!-\d+$)/, "'").replaceAll('"', '""')}"`;
  const table = [["image", "label", "split", "group"], ...rows.map((row) => row.with(2, row[2] || "train"))];
  const text = table.map((row) => used.map((column) => cell(row[column])).join(",") + "\r\n").join("");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeff" + text], { type: "text/csv" }));
  link.download = saved;
  link.click();
  isSaved = true;
  show();
}

const thumbnails = picks.map((pick, number) =>
  Object.assign(new Image(), { src: pick.picture, alt: "", onclick: () => go(number) }),
);
$("all").append(...thumbnails);
$("save").onclick = save;
$("search").oninput = show;
addEventListener("beforeunload", (event) => isSaved || event.preventDefault());
addEventListener("keydown", (event) => {
  const isTyping = Boolean($("search").value);
  const choose = (number) => choices()[number] !== undefined && label(choices()[number]);
  const actions = { Enter: () => choose(0), Escape: () => go(current) };
  if (!isTyping) {
    Object.assign(actions, { ArrowRight: () => go(current + 1), ArrowLeft: () => go(current - 1), Delete: () => label() });
    for (let key = 1; hasShortcuts && key <= 9; key++) actions[key] = () => choose(key - 1);
  }
  const isOnButton = event.key === "Enter" && event.target.tagName === "BUTTON";
  if (event.ctrlKey || event.metaKey || event.altKey || isOnButton) return;
  if (event.key in actions) {
    event.preventDefault();
    actions[event.key]();
  } else if (event.key.length === 1 && event.key !== " ") {
    $("search").focus();
  }
});
show();
