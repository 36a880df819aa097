// All that the reader can change. Every part of the page is drawn from this and from the data.

const NO_FILTERS = { text: "", least: "", most: "", label: "all", filters: [], review: false };
const FIRST_QUERY = { ...NO_FILTERS, sort: RANKED_BY, descending: Boolean(COMPARISON) };

const state = {
  /** The search, the filters and the order. */
  query: FIRST_QUERY,
  /** The positions of all traces in the query's order, and of those that it keeps. */
  order: [],
  shown: [],
  /**
   * What the keys go through: the order when the reader last chose a query or a row, and the traces
   * marked since. So a verdict that moves a trace in the list changes neither the next nor the last.
   */
  reading: { order: [], marked: new Set() },
  /** The position of the trace to show. It need not be among those that the query keeps. */
  chosen: null,
  /**
   * That trace, once it is unpacked and drawn: its position, detail, rows and plots; the current
   * step and piece; the search's hits in it and the current hit; and the piece being read.
   */
  opened: null,
  /** Which columns the figures and the steps show, and what is folded away. */
  view: { scalar: null, measure: null, split: null, figures: true, others: true },
  /** By trace id: "right", "wrong", or "" for one that was taken back. */
  verdicts: new Map(),
  /** Those of them that the browser would not store, and whether they have been downloaded. */
  unsaved: new Map(),
  downloaded: false,
  /** By trace id, an earlier report's verdicts on traces that have none here. */
  earlier: new Map(),
};

const verdictOf = (i) => state.verdicts.get(DATA.ids[i]) || null;

/** Null while another trace is on its way. */
const openedNow = () => (state.opened?.position === state.chosen ? state.opened : null);
