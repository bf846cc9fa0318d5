/** The few things needed from ipywidgets and JupyterLab that anywidget does not pass on. All are optional. */

const WIDGET_VIEW = "application/vnd.jupyter.widget-view+json";

interface OutputModel {
  data: Record<string, { model_id?: string } | undefined>;
  toJSON(): { data?: Record<string, unknown> };
  setData(options: object): void;
}

interface LuminoWidget {
  parent: LuminoWidget | null;
  model?: { length?: number; get?(index: number): OutputModel };
}

export interface WidgetModel {
  comm_live?: boolean;
  comm?: { jsServicesComm?: { isDisposed: boolean }; on_msg?(handler: (message: unknown) => unknown): void };
  views?: Record<string, Promise<{ luminoWidget?: LuminoWidget }>>;
  _handle_comm_msg?(message: unknown): unknown;
}

export function isConnected(model: WidgetModel): boolean {
  return model.comm_live !== false && !model.comm?.jsServicesComm?.isDisposed;
}

/** anywidget drops every message to a model that took over two seconds to start, as one can on a busy page. */
export function keepListening(model: WidgetModel): void {
  const base = Object.getPrototypeOf(Object.getPrototypeOf(model)) as WidgetModel | null;
  if (base?._handle_comm_msg) model.comm?.on_msg?.(base._handle_comm_msg.bind(model));
}

/** Keeps the widget out of the saved notebook, where it would later hide the summary behind "model not found". */
export async function saveWithoutWidget(model: WidgetModel, panel: string): Promise<void> {
  for (const view of await Promise.all(Object.values(model.views ?? {}))) {
    let area = view.luminoWidget?.parent;
    while (area && !area.model?.get) area = area.parent;
    for (let index = 0; index < (area?.model?.length ?? 0); index++) {
      const output = area?.model?.get?.(index);
      if (output?.data[WIDGET_VIEW]?.model_id !== panel || Object.hasOwn(output, "toJSON")) continue;
      // What is drawn comes from `data`, and what is saved from `toJSON`.
      Object.defineProperty(output, "data", { value: output.data });
      const whole = output.toJSON.bind(output);
      output.toJSON = () => {
        const { data = {}, ...rest } = whole();
        return { ...rest, data: Object.fromEntries(Object.entries(data).filter(([type]) => type !== WIDGET_VIEW)) };
      };
      output.setData({});
    }
  }
}
