"""The page's style sheet. The series' colours stay apart for colour-blind readers."""

STYLE = """
:root {
  color-scheme: light dark;
  --page: #f4f5f7; --card: #fff; --ink: #1b2029; --soft: #5b6472; --line: #e1e4e9;
  --well: #f7f8fa; --mark: #c6f0d2; --dropped: #cf4a3c; --plain: #a3abb8;
  --c0: #2f6fde; --c1: #eda02b; --c2: #17a088; --c3: #b45cc4; --c4: #6cbce8; --c5: #8a6a45;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #101318; --card: #191d25; --ink: #e5e8ee; --soft: #9aa4b3; --line: #2c323d;
    --well: #12161c; --mark: #1c4d31; --dropped: #f07b6d; --plain: #5d6776; --c0: #5c93f5;
  }
}
* { box-sizing: border-box; }
body { margin: 0; background: var(--page); color: var(--ink);
  font: 14px/1.45 Inter, system-ui, sans-serif; }
main { max-width: 1180px; margin: auto; padding: 22px clamp(10px, 3vw, 28px) 40px; }
h1, h2, h3, p, dl, dd, figure, pre { margin: 0; }
h1, h2, td:first-child, .note, figcaption, .problems td { overflow-wrap: anywhere; }
h1 { font-size: 26px; letter-spacing: -.02em; }
h2 { font-size: 21px; letter-spacing: -.01em; padding-top: 32px; }
h3 { font-size: 14px; margin-bottom: 8px; }
a { color: var(--c0); }
header { margin-bottom: 14px; }
.note { color: var(--soft); font-size: 12.5px; }
.card > * + .note { margin-top: 6px; }
.card > h3 + .note { margin: -4px 0 10px; }

dl, .cards, .stack, .samples { display: flex; flex-wrap: wrap; gap: 12px; }
dl { margin-bottom: 12px; }
dl div, .card { background: var(--card); border: 1px solid var(--line); border-radius: 10px; }
dl div { flex: 1 1 112px; display: flex; flex-direction: column-reverse; padding: 10px 16px; }
dd { font-size: 23px; font-weight: 650; letter-spacing: -.02em; }
dt { color: var(--soft); font-size: 12.5px; }
.card { padding: 13px 16px; min-width: 0; display: flex; flex-direction: column; }
.cards > * { flex: 1 1 420px; min-width: 0; }
.cards > .wide { flex-basis: 100%; }
.stack { flex-flow: column nowrap; }
.stack > * { flex: auto; }

.scroll { overflow-x: auto; }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; }
th { color: var(--soft); font-size: 12.5px; font-weight: 500; }
th, td { padding: 2px 0 2px 18px; text-align: right; white-space: nowrap; }
th:first-child, td:first-child { padding-left: 0; text-align: left; white-space: normal; }
td small { font-size: inherit; color: var(--soft); }
td b { display: inline-block; min-width: 1.6em; color: var(--soft); font-weight: 400; }
.sources td { border-top: 1px solid var(--line); padding-block: 4px; }
.sources td:first-child { min-width: 9em; }
.sources td:nth-child(2), .bars td:nth-child(2) { width: 33%; }
.bars td:first-child { width: 42%; }
.spread td:first-child { width: 26%; }
.spread td:nth-child(2) { width: 50%; }
.problems td { text-align: left; white-space: normal; vertical-align: top; }
.problems td:first-child { color: var(--dropped); white-space: nowrap; width: 1%; }
.funnel td { padding-block: 3px; }
.funnel td:first-child { width: 34%; }
.funnel td:nth-child(2) { width: 40%; }
.funnel tr:not(:has(.rule)) td, .making tr + tr td { border-top: 1px solid var(--line); }
.funnel tr:has(.rule) td { padding-block: 0 2px; font-size: 12.5px; }
.funnel tr:has(.rule) .bar { height: 5px; }
.funnel strong { font-weight: 600; }
.funnel strong + small { margin-left: 8px; font-size: 12.5px; }
.rule { display: block; padding-left: 16px; color: var(--soft); }
.making td { text-align: left; vertical-align: top; padding-block: 3px; }
.making td:first-child { white-space: nowrap; width: 1%; }
.making td + td { color: var(--soft); white-space: normal; overflow-wrap: anywhere; }

.bar { display: block; width: 100%; height: 11px; }
.histogram { width: 100%; flex: 1 1 210px; min-height: 210px; overflow: visible; }
.histogram line { stroke: var(--line); }
.histogram text { fill: var(--soft); font-size: 11px; }
.keys { color: var(--soft); font-size: 12.5px; display: flex; gap: 16px; margin-bottom: 6px; }
.key i { display: inline-block; width: 9px; height: 9px; border-radius: 2px; margin-right: 6px; }
rect, .key i { fill: var(--colour); background: var(--colour); }
.c0 { --colour: var(--c0); } .c1 { --colour: var(--c1); } .c2 { --colour: var(--c2); }
.c3 { --colour: var(--c3); } .c4 { --colour: var(--c4); } .c5 { --colour: var(--c5); }
.dropped { --colour: var(--dropped); } .plain { --colour: var(--plain); }

figure { flex: 1 1 420px; min-width: 0; padding: 9px 12px; background: var(--well);
  border: 1px solid var(--line); border-radius: 8px; }
figcaption { color: var(--soft); font-size: 12px; margin-bottom: 5px; }
figcaption strong { display: block; color: var(--ink); font-weight: 600; }
pre { font: 12px/1.55 ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", monospace; tab-size: 4;
  white-space: pre-wrap; overflow-wrap: anywhere; max-height: 23em; overflow-y: auto; }
details { border-top: 1px solid var(--line); }
details > .samples { margin: 4px 0 12px; }
summary { padding-block: 4px; cursor: pointer; overflow-wrap: anywhere; }
summary strong { font-weight: 600; }
summary small { margin-left: 8px; font-size: 12.5px; color: var(--soft); }
.pair { flex-basis: 100%; min-width: 0; }
mark { background: var(--mark); color: var(--ink); padding-block: 2px; }
.control { color: var(--dropped); outline: 1px dotted; unicode-bidi: isolate; }
.gap { margin: 0 4px; padding: 1px 7px; border-radius: 9px; background: var(--line);
  color: var(--soft); font: 11px Inter, system-ui, sans-serif; white-space: nowrap; }

@media (max-width: 640px) {
  th, td { padding-left: 10px; font-size: 12.5px; }
  :is(.sources, .funnel) :is(th, td):nth-child(2) { display: none; }
  .funnel td:first-child { width: auto; }
  .bars td:first-child { width: 46%; }
  .card { padding-inline: 12px; }
}
"""
