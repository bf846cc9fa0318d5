/** One control. It is updated in place, so a drag or the keyboard's focus outlives each repaint. */

import { attributes, element, fill, uniqueId, write } from "./dom";
import { describe, type Explorer } from "./explorer";
import { isShown, type Control, type Option } from "./model";

const NEEDS_KERNEL = "Needs a running kernel";

export class ControlView {
  readonly node: HTMLElement;

  private readonly label = element("label", "rp-control-label");
  private readonly readout = element("span", "rp-readout");
  private readonly progress = element("progress");
  private readonly input: HTMLInputElement | HTMLSelectElement | HTMLButtonElement;
  private options: Option[] = [];

  constructor(
    private readonly start: Control,
    private readonly explorer: Explorer,
  ) {
    this.input = this.makeInput();
    this.input.name = start.name;
    this.label.htmlFor = this.input.id = uniqueId();
    const parts =
      start.kind === "button" ? [this.input, this.progress, this.readout] : [this.label, this.readout, this.input];
    this.node = element("div", `rp-control rp-${start.kind}`, ...parts);
  }

  refresh(): void {
    const { input, explorer } = this;
    const control = explorer.control(this.start);
    this.node.hidden = !isShown(control, explorer.values);
    const whyOff = control.disabled || (!explorer.live && control.options.length < 2 ? NEEDS_KERNEL : "");
    input.disabled = Boolean(whyOff);
    this.node.classList.toggle("rp-off", input.disabled);
    this.node.title = whyOff || control.help;
    if (input instanceof HTMLButtonElement) return this.refreshButton(input, control, whyOff);

    const index = control.options.findIndex((option) => option.value === control.value);
    write(this.label, control.label);
    write(this.readout, control.disabled || describe(control));
    if (input instanceof HTMLSelectElement) {
      if (JSON.stringify(this.options) !== JSON.stringify(control.options)) {
        fill(input, ...control.options.map(({ label, value }) => new Option(label, String(value))));
      }
      input.selectedIndex = index;
    } else if (control.kind === "toggle") {
      input.checked = control.value === true;
    } else {
      input.max = String(control.options.length - 1);
      input.value = String(index);
      input.ariaValueText = control.disabled || describe(control);
    }
    this.options = control.options;
  }

  private refreshButton(button: HTMLButtonElement, control: Control, whyOff: string): void {
    const { progress, failure } = this.explorer;
    const problem = failure?.name === control.name ? failure.text : "";
    const mine = progress?.name === control.name ? progress : undefined;
    write(button, control.label);
    // A disabled button would drop the keyboard's focus.
    button.ariaDisabled = progress ? "true" : null;
    this.progress.hidden = !mine;
    this.progress.value = mine?.share ?? 0;
    this.progress.ariaLabel = control.label;
    this.node.classList.toggle("rp-failed", Boolean(problem));
    this.readout.role = problem ? "alert" : null;
    write(this.readout, problem || whyOff || (mine?.text ?? ""));
  }

  private makeInput(): HTMLInputElement | HTMLSelectElement | HTMLButtonElement {
    const { name, kind } = this.start;
    const choose = (index: number) => this.explorer.move(name, this.options[index]?.value ?? null);
    if (kind === "button") {
      const button = element("button", "rp-action");
      button.onclick = () => {
        if (!this.explorer.progress) this.explorer.press(name);
      };
      return button;
    }
    if (kind === "select") {
      const select = element("select");
      select.onchange = () => choose(select.selectedIndex);
      return select;
    }
    const input = attributes(element("input"), { type: kind === "toggle" ? "checkbox" : "range" });
    input.oninput = () => (kind === "toggle" ? this.explorer.move(name, input.checked) : choose(input.valueAsNumber));
    return input;
  }
}
