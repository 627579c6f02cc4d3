// What a page carries. `_report/page/document.py` has the same types, and says what the fields mean.

/** null stands for a NaN or an infinity. */
export type Float = number | null;
export type Metric =
  "parameters" | "flops" | "time" | "size" | "gradient" | "error" | "own" | "change";

export const INFINITE = 254;
export const NAN = 255;

export interface Item {
  kind: "module" | "node" | "input" | "output" | "subgraph" | "fold" | "run";
  key: string;
  label: string;
  type?: string;
  children?: Item[];
  reads?: number[];
  makes?: number[];
  weights?: number[];
  arguments?: [string, string][];
  source?: number;
  metrics?: Partial<Record<Metric, Float>>;
  mark?: string;
  largest?: Metric[];
}

export interface Spec {
  text: string;
  shape?: string;
  layout?: string;
}

export interface Source {
  place: string;
  code: string;
}

export interface Picture {
  kind: "channels" | "heads" | "features";
  caption: string;
  labels: number[];
  height: number;
  width: number;
  low: number;
  high: number;
  pixels: string;
  is_clipped: boolean;
  tokens: string[];
  keys: string[];
  weights: string;
}

export interface Photo {
  height: number;
  width: number;
  pixels: string;
}

export interface Preview {
  summary: {
    address: string;
    shape: number[] | null;
    dtype: string | null;
    mean: Float;
    nan_count: number;
    ambiguous: boolean;
    value: string | null;
  };
  low: number;
  high: number;
  histogram: number[];
  infinite: number;
  picture: Picture | null;
  gradient: Preview | null;
  overlay: Picture | null;
  doubt: string;
}

export interface Errors {
  ok: boolean;
  max_abs: Float;
  max_rel: Float;
  cosine: Float;
  sqnr: Float;
  nan_count: number;
  mismatched: number;
  elements: number;
}

export interface Row extends Errors {
  address: string;
  candidate: string;
  kind: string;
  step: number;
  own: Errors | null;
  inside: Errors | null;
  inside_at: string;
}

export interface Note {
  items: string[];
  mark: string;
  title: string;
  text?: string;
  hint?: string;
  error?: string;
  source?: Source;
  share?: number;
  group?: string;
}

export interface GenerationStep {
  token: string;
  tensors: [string, Preview][];
}

export interface Page {
  title: string;
  root: Item;
  kind:
    | "program"
    | "capture"
    | "generate"
    | "nan"
    | "profile"
    | "compare"
    | "diff"
    | "check"
    | "lower";
  facts: [string, string][];
  values: [string, number][];
  specs: Spec[];
  weights: { address: string; role: string; spec: number; tied_to: string }[];
  sources: Source[];
  ok: boolean | null;
  verdict: string;
  focus: string | null;
  tensors: [string, Preview][];
  rows: [string, Row][];
  notes: Note[];
  steps: GenerationStep[];
  photo: Photo | null;
}

export function isAttention(preview: Preview): boolean {
  return preview.summary.address.endsWith("#probs");
}

export function bytesOf(base64: string): Uint8Array<ArrayBuffer> {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return bytes;
}

export function readPage(): Promise<Page> {
  const packed = new Response(bytesOf(document.getElementById("data")?.textContent ?? ""));
  return new Response(packed.body?.pipeThrough(new DecompressionStream("deflate"))).json();
}
