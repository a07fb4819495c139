// The controls, the view that they define, and that view's URL fragment.

const MAX_MARKER_COUNT = 6;

class Explorer {
  constructor(atlas) {
    Object.assign(this, { atlas, selection: null, trace: null, gene: null, summaryGroup: null });
    this.network = new Network(atlas, {
      getSelection: () => this.selection,
      onSelect: (selection) => this.select(selection),
      onZoom: () => this.writeFragment(),
    });
  }

  async start() {
    const { types, groups, metacells } = this.atlas;
    for (const index of types?.order ?? []) {
      const toggleType = () => this.select(this.isTypeSelected(index) ? null : { kind: "type", index });
      const button = createChip(toggleType, createSwatch(types.colors[index]), types.names[index]);
      getElement("types").append(Object.assign(button, { value: index }));
    }
    for (const index of metacells.order) {
      const name = formatSelection(this.atlas, { kind: "metacell", index });
      getElement("metacell").append(createElement("option", { value: index }, name));
    }
    for (const id of ["group", "summary-group"]) {
      getElement(id).append(...groups.labels.map((label) => createElement("option", {}, label)));
    }
    getElement("metacell").onchange = ({ target: { value } }) =>
      this.select(value === "" ? null : { kind: "metacell", index: Number(value) });
    getElement("group").onchange = ({ target }) => this.select({ ...this.selection, group: target.selectedIndex });
    getElement("summary-group").onchange = ({ target }) => this.showFractions(target.selectedIndex);
    getElement("clear").onclick = () => this.select(null);
    getElement("gene").oninput = ({ target }) => this.searchGene(target.value);
    downloads.network = {
      saveFigure: () => {
        const title = this.formatNetworkTitle();
        saveText(buildNetworkSvg(this.network, title, this.getColorScale()), "image/svg+xml", title, "svg");
      },
      getTable: () => buildFlowTable(this.atlas, this.trace, this.formatNetworkTitle()),
    };
    downloads.gene = { getTable: () => this.buildGeneTable() };
    await this.network.start();
    await this.readFragment();
    addEventListener("hashchange", () => this.readFragment());
  }

  /** Show the view that the URL fragment names. Unknown names are ignored. */
  async readFragment() {
    const { types, metacells, groups } = this.atlas;
    const parameters = new URLSearchParams(location.hash.slice(1));
    const kind = parameters.has("type") ? "type" : "metacell";
    const index = (kind === "type" ? types : metacells)?.names.indexOf(parameters.get(kind)) ?? -1;
    const [group, summaryGroup] = ["at", "read"].map((name) => groups.labels.indexOf(parameters.get(name)));
    const rows = parameters.get("rows")?.split(",").map(Number);
    this.isReadingFragment = true;
    await this.network.setZoom(rows?.length === 2 && rows[0] > rows[1] ? rows : null);
    await this.select(index < 0 ? null : { kind, index, ...(group < 0 ? {} : { group }) });
    if (this.trace && summaryGroup >= 0) this.showFractions(summaryGroup);
    await this.searchGene((getElement("gene").value = parameters.get("gene") ?? ""));
    this.isReadingFragment = false;
  }

  writeFragment() {
    if (this.isReadingFragment) return;
    const { atlas, trace, gene } = this;
    const parameters = new URLSearchParams();
    if (trace) {
      const { kind, index, group } = trace.selection;
      parameters.set(kind, (kind === "type" ? atlas.types : atlas.metacells).names[index]);
      parameters.set("at", atlas.groups.labels[group]);
      parameters.set("read", atlas.groups.labels[this.summaryGroup]);
    }
    if (gene) parameters.set("gene", gene.name);
    const zoom = this.network.getZoom();
    if (zoom) parameters.set("rows", zoom.map((row) => row.toFixed(2)).join(","));
    history.replaceState(null, "", parameters.size ? `#${parameters}` : location.href.split("#")[0]);
  }

  isTypeSelected(type) {
    return this.selection?.kind === "type" && this.selection.index === type;
  }

  /** Trace a type or a metacell from a group: by default, that in which it is most abundant. */
  async select(selection) {
    const { atlas } = this;
    const mass = selection ? sumSelectedMass(atlas, selection) : [];
    const group = mass[selection?.group] > 0 ? selection.group : mass.indexOf(max(mass));
    this.selection = selection && { ...selection, group };
    this.trace = max(mass) > 0 ? computeTrace(atlas, this.selection) : null;
    this.network.setTrace(this.trace);
    this.updateControls(mass);
    this.showMarkers();
    this.showDrivers();
    const lastGroup = atlas.steps.length;
    if (this.trace) this.showFractions(group === lastGroup ? 0 : lastGroup);
    this.writeFragment();
    getElement("composition-panel").hidden = !atlas.types && !this.trace;
    if (!getElement("composition-panel").hidden) await plotComposition(atlas, this.trace);
    await this.drawKinetics();
  }

  updateControls(selectedMass) {
    const { atlas, selection, trace } = this;
    for (const button of getElement("types").children) {
      button.setAttribute("aria-pressed", this.isTypeSelected(Number(button.value)));
    }
    getElement("metacell").value = selection?.kind === "metacell" ? selection.index : "";
    getElement("trace-controls").hidden = getElement("trace-summary").hidden = !trace;
    getElement("trace-hint").hidden = selection !== null;
    getElement("trace-title").textContent = trace?.name ?? "Whole embryo";
    getElement("trace-message").textContent =
      selection && !trace ? `No flow passes through ${formatSelection(atlas, selection)}.` : "";
    if (!trace) return;
    selectedMass.forEach((value, group) => (getElement("group").options[group].disabled = value === 0));
    getElement("group").selectedIndex = selection.group;
  }

  /** List every label of the trace in one group, with its interval. */
  showFractions(group) {
    const start = this.selection.group;
    const rows = listTraceFractions(this.atlas, this.trace, group);
    const createRow = ({ name, color, fraction, interval }) =>
      createElement(
        "tr",
        {},
        createElement("td", {}, createSwatch(color), name),
        createElement("td", { className: "number" }, `${(100 * fraction).toFixed(1)}%`),
        createElement("td", { className: "number" }, interval?.map((bound) => (100 * bound).toFixed(1)).join("–") ?? ""),
      );
    this.summaryGroup = getElement("summary-group").selectedIndex = group;
    getElement("summary-title").textContent = ["Origins", "Composition", "Fates"][Math.sign(group - start) + 1];
    getElement("fractions").replaceChildren(...rows.map(createRow));
    const hasIntervals = rows.some(({ interval }) => interval);
    getElement("interval-source").hidden = !hasIntervals;
    getElement("interval-note").hidden = hasIntervals;
    this.writeFragment();
  }

  createGeneChip(name, title = "") {
    const chip = createChip(() => this.searchGene((getElement("gene").value = name)), name);
    return Object.assign(chip, { title });
  }

  showMarkers() {
    const { markers, names } = this.atlas.genes;
    const topMarkers = (markers.type.length ? markers.type : markers.metacell).flatMap((genes) => genes.slice(0, 1));
    const genes = this.selection ? markers[this.selection.kind][this.selection.index] : [...new Set(topMarkers)];
    const chips = genes.slice(0, MAX_MARKER_COUNT).map((gene) => this.createGeneChip(names[gene]));
    getElement("markers").replaceChildren(...(chips.length ? [this.selection ? "Enriched" : "Try", ...chips] : []));
  }

  showDrivers() {
    const { drivers, types } = this.atlas;
    const entry = this.selection?.kind === "type" ? drivers?.[this.selection.index] : null;
    getElement("drivers-panel").hidden = !entry;
    if (!entry) return;
    const chips = entry.rows.map(([name, effect, , qvalue]) =>
      this.createGeneChip(name, `effect ${formatNumber(effect)}, q = ${formatNumber(qvalue)}`),
    );
    getElement("drivers").replaceChildren(...(chips.length ? [entry.label, ...chips] : [`${entry.label}: ${entry.message}`]));
    getElement("drivers-panel").querySelector("[data-table]").hidden = !chips.length;
    const title = `${entry.label} of ${types.names[this.selection.index]}`;
    downloads.drivers = { getTable: () => ({ title, columns: ["gene", "effect", "pvalue", "qvalue"], rows: entry.rows }) };
  }

  async searchGene(text) {
    const { genes } = this.atlas;
    this.latestQuery = text;
    const isBlank = text.trim() === "";
    const index = isBlank ? -1 : findGene(genes, text);
    const suggestions = isBlank ? [] : suggestGenes(genes, text);
    getElement("gene-names").replaceChildren(...suggestions.map((value) => createElement("option", { value })));
    const gene = index >= 0 && index < genes.storedCount ? await readGene(this.atlas, index) : null;
    if (this.latestQuery !== text) return; // the user has typed more in the meantime
    let message = "";
    if (isBlank) message = "Type a gene to color the network by it, and to draw its kinetics.";
    else if (index < 0) message = `No gene is named ${text}.`;
    else if (!gene) message = `${genes.names[index]} is in the atlas, but not in this page. Write the report with it among its genes.`;
    getElement("gene-message").textContent = message;
    const hasChanged = gene?.name !== this.gene?.name;
    this.gene = gene;
    this.showColorScale();
    this.writeFragment();
    if (!hasChanged) return;
    this.network.setColors(this.getMetacellColors(), gene?.values);
    await this.drawKinetics();
  }

  getMetacellColors() {
    const { gene, atlas } = this;
    if (!gene) return atlas.metacells.colors;
    const maxIndex = atlas.geneColors.length - 1;
    return Array.from(gene.values, (v) => atlas.geneColors[Math.round(maxIndex * Math.sqrt(v / (gene.maximum || 1)))]);
  }

  /** Describe the network's colors; return null if they are the types'. */
  getColorScale() {
    const { gene, atlas } = this;
    const listStops = (colors, exponent) => colors.map((color, i) => [color, 100 * (i / (colors.length - 1)) ** exponent]);
    if (gene) {
      const name = `${gene.name}, ${atlas.genes.unit}`;
      return { name, stops: listStops(atlas.geneColors, 2), low: 0, high: formatNumber(gene.maximum) };
    }
    const { labels } = atlas.groups;
    return atlas.types ? null : { name: "Mean time", stops: listStops(atlas.timeColors, 1), low: labels[0], high: labels.at(-1) };
  }

  showColorScale() {
    const scale = this.getColorScale();
    getElement("scale").hidden = !scale;
    if (!scale) return;
    for (const part of ["name", "low", "high"]) getElement(`scale-${part}`).textContent = scale[part];
    const stops = scale.stops.map(([color, offset]) => `${color} ${offset}%`);
    getElement("scale-colors").style.background = `linear-gradient(to right, ${stops})`;
  }

  formatNetworkTitle() {
    const subject = this.trace ? `Trace of ${formatTrace(this.atlas, this.trace)}` : "Flows over time";
    return this.gene ? `${subject}, colored by ${this.gene.name}` : subject;
  }

  buildGeneTable() {
    const { metacells, types } = this.atlas;
    const rows = metacells.names.map((name, m) => [name, types?.names[metacells.types[m]], this.gene.values[m]]);
    return { title: `${this.gene.name} by metacell`, columns: ["metacell", "type", "expression"], rows };
  }

  async drawKinetics() {
    getElement("kinetics-panel").hidden = !this.gene;
    if (this.gene) await plotKinetics(this.atlas, this.gene, this.trace);
  }
}

function connectButtons({ tables }) {
  const connect = (selector, handleClick) => {
    for (const element of document.querySelectorAll(selector)) element.onclick = () => handleClick(element);
  };
  connect("[data-figure]", ({ dataset }) => downloads[dataset.figure].saveFigure());
  connect("[data-table]", ({ dataset }) => saveCsv(downloads[dataset.table]?.getTable() ?? tables[dataset.table]));
  connect("[data-image]", (button) => {
    const { src, alt } = button.closest("figure").querySelector("img");
    saveUrl(src, alt, "png");
  });
  // The fragment stores the view, so links within the page must not replace it.
  connect('a[href^="#"]', ({ hash }) => {
    const section = getElement(hash.slice(1));
    section.focus({ preventScroll: true });
    section.scrollIntoView();
    return false;
  });
}

async function startPage() {
  getElement("status").textContent = "Loading…";
  trackViewport();
  startTables();
  try {
    const atlas = await readAtlas(JSON.parse(getElement("data").textContent));
    const explorer = new Explorer(atlas);
    connectButtons(atlas);
    await explorer.start();
    getElement("status").textContent = "";
    if (atlas.embryos) await plotTiming(atlas);
    await plotMass(atlas);
    return explorer;
  } catch (error) {
    getElement("status").textContent = `The explorer could not start (${error.message}). It needs a browser from 2023 or later.`;
    throw error;
  }
}

window.explorer = startPage();
