// The search's hits in the open trace. They are painted over the text, which stays as it is.

/** The text nodes under these elements, in order. */
function textNodesOf(elements) {
  const nodes = [];
  for (const element of elements) {
    const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) nodes.push(walker.currentNode);
  }
  return nodes;
}

/**
 * The elements are read as one text, so a hit may run over tokens and steps. It is a range in each
 * of its text nodes, which leaves out the numbers that stand between two steps.
 */
function hitsIn(elements, terms) {
  const nodes = textNodesOf(elements);
  let [first, before] = [0, 0];
  return spansOf(nodes.map(({ data }) => data).join(""), terms).map(([start, end]) => {
    while (before + nodes[first].length <= start) before += nodes[first++].length;
    const ranges = [];
    for (let n = first, at = before; at < end; at += nodes[n++].length) {
      const [startOffset, endOffset] = [start, end].map((x) => clamp(x - at, 0, nodes[n].length));
      const [startContainer, endContainer] = [nodes[n], nodes[n]];
      ranges.push(new StaticRange({ startContainer, startOffset, endContainer, endOffset }));
    }
    return ranges;
  });
}

/** A browser without highlights still goes from hit to hit. */
function paint(name, hits) {
  if (!CSS.highlights) return;
  const highlight = new Highlight();
  for (const range of hits.flat()) highlight.add(range);
  highlight.priority = name === "current-hit" ? 1 : 0;
  CSS.highlights.set(name, highlight);
}

function findHits() {
  const terms = termsOf(state.query.text);
  const texts = [
    ...all("#detail .searched").map((element) => [element]),
    all("#steps .text"),
    ...all("#title h2 > :is(bdi, .tag:nth-child(3))").map((element) => [element]),
  ];
  const hits = terms.length ? texts.flatMap((elements) => hitsIn(elements, terms)) : [];
  state.opened.hits = hits;
  const holders = new Set(hits.map(([{ startContainer }]) => startContainer.parentNode));
  for (const fact of all(".facts dd")) fact.classList.toggle("whole", holders.has(fact));
  paint("hit", hits);
  markHit(0);
  measureCover();
}

function markHit(n) {
  const { opened } = state;
  opened.hit = n < opened.hits.length ? n : 0;
  paint("current-hit", opened.hits.slice(opened.hit, opened.hit + 1));
  $("hits").hidden = !opened.hits.length;
  $("hit-count").textContent = `${opened.hit + 1} of ${opened.hits.length.toLocaleString("en")}`;
}

/** The current hit's element, and a range that can be measured. Null if there is none. */
function currentHit() {
  const hit = state.opened?.hits[state.opened.hit];
  if (!hit) return null;
  const range = new Range();
  range.setStart(hit[0].startContainer, hit[0].startOffset);
  range.setEnd(hit.at(-1).endContainer, hit.at(-1).endOffset);
  return [hit[0].startContainer.parentNode, range];
}

function moveHit(by) {
  const { hits, hit } = state.opened ?? {};
  if (!hits?.length) return;
  markHit((hit + by + hits.length) % hits.length);
  reveal(...currentHit());
}

function hitButtons() {
  const button = (by, text, title) =>
    el("button", { title, "aria-label": title, onclick: () => moveHit(by) }, text);
  return el(
    "span",
    { id: "hits" },
    el("small", { id: "hit-count" }),
    button(-1, "↑", "The hit before"),
    button(1, "↓", "The next hit"),
  );
}
