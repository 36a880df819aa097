// The start.

let resizing;
addEventListener("resize", () => {
  // A phone changes only the height whenever its bars or its keyboard come and go.
  if (innerWidth === laidOutAt) {
    measureCover();
    return drawRows();
  }
  returnToToken();
  clearTimeout(resizing);
  resizing = setTimeout(redraw, 100);
});
addEventListener("scroll", noteToken, true);

setUpHistory();
setUpTip();
setUpOverview();
setUpList();
setUpControls();
setUpVerdicts();
setUpKeys();
drawOverview();
followAddress();
