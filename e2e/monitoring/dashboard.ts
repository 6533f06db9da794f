// Grafana's types, as they apply to a dashboard's JSON. `run` appends each dashboard to this file as a literal.
import type { Dashboard, GraphFieldConfig, Panel, RowPanel } from "@grafana/schema";
import type { Options as StatOptions } from "@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen";
import type { Options as TimeSeriesOptions } from "@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen";

/** JSON holds an enum's value, which TypeScript does not accept for the enum. */
type Json<T> = unknown extends T
  ? T
  : T extends string
    ? `${T}`
    : T extends object
      ? { [K in keyof T]: Json<T[K]> }
      : T;

type FieldDefaults = NonNullable<Panel["fieldConfig"]>["defaults"];

type PrometheusQuery = { expr: string; legendFormat: string };
type SqlQuery = { editorMode: "code"; rawQuery: true; format: "time_series" | "table"; rawSql: string };

/** Grafana's own Panel accepts any type, options and targets. It fills in the options that a panel leaves out. */
type PanelOf<Type, Options, Custom> = Omit<Panel, "type" | "options" | "targets" | "fieldConfig"> & {
  type: Type;
  description: string;
  options: Partial<Options>;
  targets: ({ refId: string } & (PrometheusQuery | SqlQuery))[];
  fieldConfig: { defaults: Omit<FieldDefaults, "custom"> & { unit: string; custom?: Custom }; overrides: [] };
};

export type DashboardJson = Json<
  Omit<Dashboard, "panels"> & {
    panels: (
      | RowPanel
      | PanelOf<"stat", StatOptions, never>
      | PanelOf<"table", Record<string, never>, never>
      | PanelOf<"timeseries", TimeSeriesOptions, GraphFieldConfig>
    )[];
  }
>;
