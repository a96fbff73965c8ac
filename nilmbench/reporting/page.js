// MLflow shows the page in an iframe with a blob: URL, in which fragment links do nothing.
addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (link && location.protocol === "blob:") {
    event.preventDefault();
    document.getElementById(link.hash.slice(1)).scrollIntoView();
  }
});

// The viewer of true and predicted power. trace_viewer.py encodes its data.
const viewer = document.getElementById("viewer");
if (viewer) {
  const MISSING_WATTS = 65535;
  const PLOT_HEIGHT = 130;
  const MARGIN = { top: 8, right: 20, bottom: 18, left: 62 };
  const houses = JSON.parse(viewer.dataset.houses);
  const [houseSelect, modelSelect, daySelect] = viewer.querySelectorAll("select");
  const panels = viewer.querySelector(".panels");
  const note = viewer.querySelector(".note");
  let latestRenderId = 0;

  const decodeSeries = async (base64Text) => {
    const bytes = Uint8Array.from(atob(base64Text), (character) => character.charCodeAt(0));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
    return new Uint16Array(await new Response(stream).arrayBuffer());
  };

  // The current selection is retained if it is among the new options.
  const setOptions = (select, names, defaultIndex) => {
    const currentIndex = names.indexOf(select.value);
    select.replaceChildren(...names.map((name) => new Option(name, name)));
    select.selectedIndex = currentIndex < 0 ? defaultIndex : currentIndex;
  };

  const drawPanel = (canvas, trueWatts, predictedWatts) => {
    const width = panels.clientWidth;
    canvas.width = width * devicePixelRatio;
    canvas.height = PLOT_HEIGHT * devicePixelRatio;
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    const maxWatts = [...trueWatts, ...predictedWatts]
      .filter((watts) => watts !== MISSING_WATTS)
      .reduce((maximum, watts) => Math.max(maximum, watts), 10);
    const toX = (index) => MARGIN.left + ((width - MARGIN.left - MARGIN.right) * index) / trueWatts.length;
    const toY = (watts) => PLOT_HEIGHT - MARGIN.bottom - ((PLOT_HEIGHT - MARGIN.bottom - MARGIN.top) * watts) / maxWatts;
    const buildStepPath = (series) => {
      const isMissing = (index) => (series[index] ?? MISSING_WATTS) === MISSING_WATTS;
      const path = new Path2D();
      series.forEach((watts, index) => {
        if (isMissing(index)) return;
        if (isMissing(index - 1)) path.moveTo(toX(index), toY(0));
        path.lineTo(toX(index), toY(watts));
        path.lineTo(toX(index + 1), toY(watts));
        if (isMissing(index + 1)) path.lineTo(toX(index + 1), toY(0));
      });
      return path;
    };
    context.fillStyle = "#b8b8b8";
    context.fill(buildStepPath(trueWatts));
    context.strokeStyle = "#0072b2";
    context.stroke(buildStepPath(predictedWatts));
    context.fillStyle = "#57606a";
    context.font = "12px system-ui, sans-serif";
    context.textAlign = "right";
    for (const watts of [0, maxWatts]) {
      context.fillText(`${watts.toLocaleString("en")} W`, MARGIN.left - 4, toY(watts) + 4);
    }
    context.textAlign = "center";
    for (let hour = 0; hour <= 24; hour += 6) {
      context.fillText(`${hour}:00`, toX((trueWatts.length * hour) / 24), PLOT_HEIGHT - 3);
    }
  };

  const renderPanels = async () => {
    const renderId = ++latestRenderId;
    const house = houses[houseSelect.selectedIndex];
    const firstBin = daySelect.selectedIndex * house.binsPerDay;
    const decodeDay = async (base64Text) => (await decodeSeries(base64Text)).slice(firstBin, firstBin + house.binsPerDay);
    const elements = [];
    for (const appliance of house.appliances) {
      const prediction = appliance.predictions[modelSelect.selectedIndex];
      const title = document.createElement("p");
      title.textContent = prediction ? appliance.name : `${appliance.name} (no prediction)`;
      const canvas = document.createElement("canvas");
      drawPanel(canvas, await decodeDay(appliance.truth), prediction ? await decodeDay(prediction) : []);
      elements.push(title, canvas);
    }
    if (renderId !== latestRenderId) return; // a newer selection has superseded this one
    panels.replaceChildren(...elements);
    const hint = house.isAveraged ? " Use nilmbench plot for the full resolution." : "";
    note.textContent = `Grey: ground truth. Blue: ${modelSelect.value}. Means over ${house.binSeconds} s; times in UTC.${hint}`;
  };

  const selectHouse = () => {
    const house = houses[houseSelect.selectedIndex];
    setOptions(modelSelect, house.models, 0);
    setOptions(daySelect, house.days, house.peakDayIndex);
    renderPanels();
  };

  setOptions(houseSelect, houses.map((house) => house.title), 0);
  houseSelect.onchange = selectHouse;
  modelSelect.onchange = daySelect.onchange = onresize = renderPanels;
  viewer.hidden = false;
  selectHouse();
}
