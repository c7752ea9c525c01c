"use strict";
const report = JSON.parse(document.getElementById("report").textContent);
const FAILURES = {
  no_route: ["no route", "#8e44ad"],
  refused: ["refused", "#e67e22"],
  no_reply: ["no reply", "#d0342c"],
  wrong_process: ["the wrong process answered", "#e84393"],
  large_packets_stall: ["large packets stall", "#e6b800"],
  failed: ["failed", "#8d5524"],
};
const LOSSY = ["loses packets", "#7b1e3a"];
const UNTIMED = "#9fb8a8";
const UNTRIED = "rgba(128, 136, 150, 0.18)";

function add(parent, tag, text = "", className = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  if (className) element.className = className;
  return element;
}

const speed = (mbps) => (mbps < 999.5 ? `${mbps.toFixed(0)} Mbit/s` : `${(mbps / 1000).toFixed(1)} Gbit/s`);
const shade = (share) => `hsl(208, 70%, ${90 - 55 * share}%)`;

// A lost packet or two among a path's few hundred may be chance.
const flaw = (path) => FAILURES[path.outcome] ?? (path.loss >= 0.003 ? LOSSY : undefined);

function describe(from, to, path) {
  const lines = [`${report.hosts[from].name} \u2192 ${report.hosts[to].name}`];
  if (!path) return [...lines, "not tried"];
  lines.push(FAILURES[path.outcome]?.[0] ?? (path.mbps ? speed(path.mbps) : "works, not timed"));
  if (path.is_cpu_bound) lines.push("a processor was the limit");
  if (path.loaded_mbps) lines.push(`${speed(path.loaded_mbps)} while all hosts send`);
  if (path.loss) lines.push(`${(100 * path.loss).toFixed(2)}% of packets are lost`);
  if (path.round_trip_us) lines.push(`round trip ${path.round_trip_us.toFixed(0)} \u00b5s`);
  if (path.mtu) lines.push(`packets of ${path.mtu} bytes pass`);
  return lines;
}

// Rows send, and columns receive. A gap parts the islands, unless nearly every host is one.
function drawMap(section, network, top) {
  const order = network.islands.flat();
  const cell = Math.max(Math.min(44, Math.floor(400 / order.length)), order.length > 320 ? 1 : 3);
  const gap = network.islands.length > 32 ? 0 : 5;
  const offsets = network.islands.flatMap((island, n) => island.map(() => n * gap)).map((gaps, i) => gaps + i * cell);
  const side = offsets.at(-1) + cell;
  const canvas = add(section, "canvas");
  const pen = canvas.getContext("2d");
  const font = "12px system-ui, sans-serif";
  pen.font = font;
  const widest = Math.max(...order.map((host) => pen.measureText(report.hosts[host].name).width));
  const margin = Math.ceil(Math.min(widest, 140)) + 8;
  const scale = order.length > 320 ? 1 : window.devicePixelRatio;
  canvas.width = canvas.height = (margin + side) * scale;
  canvas.style.width = `${margin + side}px`;
  pen.scale(scale, scale);
  pen.translate(margin, margin);

  const paths = new Map(network.paths.map((path) => [`${path.from} ${path.to}`, path]));
  const size = cell > 6 ? cell - 1 : cell;
  order.forEach((from, row) =>
    order.forEach((to, column) => {
      const path = paths.get(`${from} ${to}`);
      pen.fillStyle = !path ? UNTRIED : (flaw(path)?.[1] ?? (path.mbps ? shade(path.mbps / top) : UNTIMED));
      pen.fillRect(offsets[column], offsets[row], size, size);
    }),
  );

  Object.assign(pen, { font, textBaseline: "middle", fillStyle: getComputedStyle(section).color });
  const every = Math.ceil(14 / cell);
  order.forEach((host, index) => {
    if (index % every) return;
    const [name, middle] = [report.hosts[host].name, offsets[index] + cell / 2];
    pen.textAlign = "right";
    pen.fillText(name, -6, middle, margin - 8);
    pen.save();
    pen.rotate(-Math.PI / 2);
    pen.textAlign = "left";
    pen.fillText(name, 6, middle, margin - 8);
    pen.restore();
  });

  canvas.onmouseleave = () => (details.hidden = true);
  canvas.onmousemove = ({ clientX, clientY }) => {
    const box = canvas.getBoundingClientRect();
    const hostAt = (pixels) => {
      const at = (pixels * (margin + side)) / box.width - margin;
      return order[offsets.findIndex((offset) => offset <= at && at < offset + cell)];
    };
    const [from, to] = [hostAt(clientY - box.top), hostAt(clientX - box.left)];
    details.hidden = from === undefined || to === undefined || from === to;
    if (details.hidden) return;
    details.textContent = describe(from, to, paths.get(`${from} ${to}`)).join("\n");
    details.style.left = `${Math.min(clientX + 14, innerWidth - details.offsetWidth - 20)}px`;
    details.style.top = `${Math.min(clientY + 14, innerHeight - details.offsetHeight - 4)}px`;
  };
}

function drawNetwork(parent, network) {
  const section = add(parent, "section");
  add(section, "h2", [network.name, ...network.subnets.slice(0, 2)].join(" "));
  const working = network.paths.filter((path) => path.outcome === "works").length;
  const note = network.is_default ? "; host names resolve here" : "";
  add(section, "p", `${working} of ${network.paths.length} paths work${note}`, "faint");
  const top = network.paths.reduce((most, path) => Math.max(most, path.mbps ?? 0), 0);
  drawMap(section, network, top);
  const legend = add(section, "p");
  if (top) {
    const key = add(legend, "span", "0", "key");
    add(key, "i", "", "scale").style.background = `linear-gradient(to right, ${shade(0)}, ${shade(1)})`;
    key.append(speed(top));
  }
  for (const [text, colour] of new Set(network.paths.map(flaw).filter(Boolean))) {
    const key = add(legend, "span", "", "key");
    add(key, "i").style.background = colour;
    key.append(text);
  }
}

function drawList(parent, heading, lines) {
  if (!lines.length) return;
  const section = add(parent, "section", "", "list");
  add(section, "h2", heading);
  const list = add(section, "ul");
  lines.forEach((line) => add(list, "li", line));
}

// A row for each host, with its faulty interfaces first. The table starts closed if it is long.
function drawInterfaces(parent) {
  if (!report.interfaces.length) return;
  const section = Object.assign(add(parent, "details", "", "list"), { open: report.hosts.length <= 16 });
  add(add(section, "summary"), "h2", "Interfaces");
  const table = add(section, "table");
  const cells = report.hosts.map((host) => {
    const row = add(table, "tr");
    add(row, "th", host.name);
    return add(row, "td");
  });
  for (const wanted of ["faulty", "sound", "untested"]) {
    for (const { host, name, verdict, why_untested } of report.interfaces.filter((one) => one.verdict === wanted)) {
      add(cells[host], "span", `${name}: ${verdict}`, `interface ${verdict}`).title = why_untested ?? "";
    }
  }
}

const main = add(document.body, "main");
const header = add(main, "p");
add(header, "span", report.verdict, `verdict ${report.verdict}`);
const sample = report.sampled ? "; a sample of the pairs" : "";
add(header, "span", `ringway doctor: ranks ${report.ranks}, hosts ${report.hosts.length}${sample}`, "faint");
add(main, "h1", report.summary);
const findings = add(main, "ul");
for (const { is_fault, text } of report.findings) add(findings, "li", is_fault ? text : `advice: ${text}`, is_fault ? "" : "advice");
if (report.checked) add(main, "p", "Checked with an allreduce on all ranks.");
if (report.exports.length) add(main, "pre", report.exports.join("\n"));
report.exports_basis.forEach((line) => add(main, "p", line, "faint"));
if (report.changes) drawList(main, "Changes", report.changes.length ? report.changes.map((change) => change.text) : ["Nothing has changed."]);
const networks = add(main, "div", "", "networks");
const details = Object.assign(add(document.body, "div"), { id: "details", hidden: true });
report.networks.forEach((network) => drawNetwork(networks, network));
if (report.networks.length) add(main, "p", "A row sends, and a column receives. Point at a cell for its figures.", "faint");
drawInterfaces(main);
drawList(main, "Untested", report.untested);
