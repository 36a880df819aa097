// The tooltip. It describes one element, and goes as soon as that moves or the reader moves on.

let described = null;

function showTip(node, { clientX, clientY }, lines) {
  const tip = refill(
    $("tip"),
    lines.map((line) => el("div", {}, line)),
  );
  tip.hidden = false;
  const below = clientY + 18;
  const top = below + tip.offsetHeight > innerHeight ? clientY - tip.offsetHeight - 8 : below;
  tip.style.left = `${clamp(clientX + 12, 0, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${top}px`;
  described = { node, top: boxOf(node).top };
}

function hideTip() {
  $("tip").hidden = true;
  described = null;
}

/** A finger leaves as soon as it is lifted, and the tip is what it asked for. */
const hideTipUnlessTouched = ({ pointerType }) => pointerType === "touch" || hideTip();

function setUpTip() {
  const hideIfMoved = () =>
    described && Math.abs(boxOf(described.node).top - described.top) > 1 && hideTip();
  addEventListener("scroll", hideIfMoved, true);
  // These come first, so whatever the event does may show a new tip.
  for (const name of ["keydown", "pointerdown", "pointercancel", "wheel", "input", "resize"])
    addEventListener(name, hideTip, { capture: true, passive: true });
}
