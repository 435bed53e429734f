"""The page's style sheet. Its colours are Okabe and Ito's, and nothing is told by colour alone."""

STYLE = """
:root { color-scheme: light dark; --page: #fff; --panel: #f6f7f9; --ink: #1b212b; --soft: #5a6472;
  --rule: #dfe3e9; --running: #0072b2; --loading: #e69f00; --waiting: #cdd7e3; --alive: #8d97a5;
  --bad: #c44a00; --good: #007f5c; --mixed: #996a00; --c0: #d55e00; --c1: #009e73; --c2: #b8609a;
  --mono: ui-monospace, "SF Mono", Menlo, Consolas, "DejaVu Sans Mono", monospace }
@media (prefers-color-scheme: dark) {
  :root { --page: #14181e; --panel: #1d232b; --ink: #e4e8ee; --soft: #9ba6b4; --rule: #313a46;
    --running: #3f9fdc; --waiting: #3a4655; --alive: #717d8c; --bad: #f58a4b; --good: #35c79e;
    --mixed: #e69f00; --c0: #f58a4b; --c1: #35c79e; --c2: #dd93c0 } }
* { box-sizing: border-box; print-color-adjust: exact }
body { margin: 0; background: var(--page); color: var(--ink); overflow-wrap: anywhere;
  font: 15px/1.5 Inter, system-ui, -apple-system, "Segoe UI", Roboto, sans-serif }
main { max-width: 1080px; margin: auto; padding: 32px 32px 64px }
h1, h2, h3, p, figure, dl, dd, pre { margin: 0 }
h1 { display: flex; gap: 12px; margin: 4px 0 6px; font-size: 26px; line-height: 32px; font-weight: 650;
  letter-spacing: -.015em }
h2 { font-size: 18px; font-weight: 620 }
h3 { font-size: 15px; font-weight: 620 }
b { font-weight: 600 }
i { font-style: normal }
small, .note, .eyebrow, dt, th, summary, .legend { color: var(--soft); font-size: 13px; font-weight: 400 }
h3 small, td small { margin-left: 10px }
section { margin-top: 34px }
summary { cursor: pointer }
header > details, header > pre { margin-top: 10px }
.note { font-size: 14px }
.status { flex: none; width: 28px; height: 28px; margin-top: 2px; border-radius: 50%; color: var(--page);
  font-size: 16px; line-height: 28px; text-align: center }
.bad { background: var(--bad) } .good { background: var(--good) } .mixed { background: var(--mixed) }
.command, .message, code, pre, .pre, .hot b { font-family: var(--mono); font-size: 13px }
.facts { display: flex; flex-wrap: wrap; gap: 6px 30px; margin: 12px 0 18px; font-size: 14px }
article { margin-top: 12px; padding: 12px 16px; background: var(--panel); border-radius: 0 6px 6px 0;
  border-left: 4px solid var(--loading) }
article.cause { border-color: var(--bad) }
.message { margin-top: 4px; font-size: 14px; font-weight: 600 }
.more { margin-top: 2px; white-space: pre-wrap }
pre, .pre { margin-top: 10px; padding: 10px 14px; border: 1px solid var(--rule); border-radius: 6px;
  background: var(--page); font-size: 12.5px; white-space: pre-wrap }
.pre { max-height: 36em; overflow: auto }
.pre summary { margin-left: 2ch; font-size: inherit }
.pre details, .library { color: var(--soft) }
.log { background: var(--panel) }

.legend { display: flex; flex-wrap: wrap; gap: 2px 18px; margin: 8px 0 }
.key { display: flex; gap: 6px; align-items: center }
.key i { width: 14px; height: 12px }
.running { fill: var(--running); background: var(--running) }
.loading { fill: var(--loading); background: var(--loading) }
.waiting, .range { fill: var(--waiting); background: var(--waiting) }
.alive { fill: var(--alive); background: var(--alive) }
.key .alive { height: 5px }
svg { position: absolute; width: 100%; height: 100%; overflow: visible }
path { vector-effect: non-scaling-stroke }

.lanes { display: grid; grid-template-columns: auto minmax(0, 1fr) auto; gap: 5px 14px; align-items: center;
  font-size: 13px; line-height: 1.2; --lane: 28px }
.lanes.many { row-gap: 3px; --lane: 17px }
.name { display: flex; gap: 10px; justify-content: space-between; white-space: nowrap }
.name small { max-width: 7em; overflow: hidden; text-overflow: ellipsis; font-size: 12px; line-height: 1.3 }
.share { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.share.head { color: var(--soft) }
.notable { font-weight: 700 }
.lane { position: relative; height: var(--lane) }
.mark, .key .mark { width: 15px; height: 15px; border-radius: 50%; background: var(--page);
  box-shadow: 0 0 0 1px var(--alive); color: var(--soft); font-size: 9px; line-height: 15px;
  text-align: center; font-weight: 700 }
.lane .mark { position: absolute; top: 50%; transform: translate(-50%, -50%) }
.mark.stopped { width: 3px; border-radius: 0; background: var(--ink); box-shadow: none }
.lane .stopped { height: 100% }
.mark.finished { color: var(--good) }
.mark.cause { z-index: 1; background: var(--bad); color: var(--page); box-shadow: 0 0 0 1.5px var(--page) }
.attempts { position: relative; height: 18px }
.attempts span { position: absolute; overflow: hidden; border-left: 1px solid var(--alive); text-indent: 6px;
  color: var(--soft); line-height: 18px; white-space: nowrap; text-overflow: ellipsis }

.xaxis, .yaxis { color: var(--soft); font-size: 12px; white-space: nowrap }
.ticks { position: relative; height: 22px; border-top: 1px solid var(--alive) }
.ticks span { position: absolute; padding-top: 5px; transform: translateX(-50%);
  background: linear-gradient(var(--alive), var(--alive)) top / 1px 4px no-repeat }
.unit { text-align: center }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, 380px), 1fr));
  gap: 16px 36px }
figcaption { margin-bottom: 12px; font-size: 14px; font-weight: 600 }
.plot { position: relative; height: 130px }
.plot, figure .xaxis { margin: 0 8px 0 38px }
.yaxis span { position: absolute; right: calc(100% + 8px); transform: translateY(50%) }
.grid { stroke: var(--rule) }
.restart { stroke: var(--alive); stroke-dasharray: 3 3 }
.key .restart { width: 0; border-left: 1px dashed var(--alive) }
.curve { fill: none; stroke: currentColor; stroke-width: 1.6; stroke-linejoin: round; stroke-linecap: round }
.key .curve { width: 20px; height: 0; border-top: 2px solid }
.median { color: var(--running); stroke-width: 3.5 } .key .median { border-width: 4px }
path.range { opacity: .6 }
.c0 { color: var(--c0) }
.c1 { color: var(--c1); stroke-dasharray: 6 4 } .key .c1 { border-top-style: dashed }
.c2 { color: var(--c2); stroke-dasharray: 1 4 } .key .c2 { border-top-style: dotted }

table { width: 100%; margin-top: 8px; border-collapse: collapse; table-layout: fixed; font-size: 14px }
th, td { padding: 7px 16px 7px 0; border-bottom: 1px solid var(--rule); text-align: left;
  vertical-align: top }
td summary { color: inherit; font-size: inherit }
.hot th:first-child { width: 56% }
.hot code { display: block; overflow: hidden; color: var(--soft); font-size: 12.5px; white-space: nowrap;
  text-overflow: ellipsis }
.hot small { display: inline-block; line-height: 1 }
.bar { height: 7px; margin-top: 4px }
.bar i { display: block; height: 100%; min-width: 1px }
.ends th:first-child { width: 3.5em } .ends th:last-child { width: 32% }

@media (max-width: 640px) {
  main { padding: 20px 14px 40px }
  h1 { font-size: 21px; line-height: 28px }
  .status { margin: 0 }
  .lanes { column-gap: 9px; font-size: 12px }
  .name small { display: none }
  .hot th:first-child { width: 50% }
  th, td { padding-right: 8px } }
"""
