import { Check, ChevronDown, Copy as CopyIcon, type LucideIcon, Search } from "lucide-preact";
import type { ComponentChildren } from "preact";
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";

export function Copy(props: {
  text: string | (() => string);
  label: string;
  icon?: LucideIcon;
  caption?: string;
}) {
  const [isCopied, setCopied] = useState(false);
  const Icon = isCopied ? Check : (props.icon ?? CopyIcon);
  const copy = async () => {
    await navigator.clipboard.writeText(typeof props.text === "string" ? props.text : props.text());
    setCopied(true);
    setTimeout(() => setCopied(false), 1500);
  };
  return (
    <button
      type="button"
      class={props.caption ? "small" : "icon"}
      onClick={copy}
      title={props.caption ? `${props.text}` : props.label}
      aria-label={props.label}
    >
      <Icon class={isCopied ? "good" : undefined} />
      {props.caption}
    </button>
  );
}

export function Command({ text }: { text: string }) {
  return (
    <div class="command">
      <pre>{text}</pre>
      <Copy text={text} label="Copy" />
    </div>
  );
}

export function Toggle(props: { on: boolean; onChange: (on: boolean) => void; children: ComponentChildren }) {
  return (
    <button type="button" aria-pressed={props.on} onClick={() => props.onChange(!props.on)}>
      {props.children}
    </button>
  );
}

export function Choice(props: {
  label: string;
  value: string;
  options: Record<string, string>;
  onChange: (value: string) => void;
}) {
  return (
    <fieldset class="choice" aria-label={props.label}>
      {Object.entries(props.options).map(([value, label]) => (
        <Toggle key={value} on={value === props.value} onChange={() => props.onChange(value)}>
          {label}
        </Toggle>
      ))}
    </fieldset>
  );
}

export function Select(props: {
  label: string;
  value: string | number;
  options: [string | number, string][];
  onChange: (value: string) => void;
}) {
  return (
    <select
      aria-label={props.label}
      value={props.value}
      onChange={(event) => props.onChange(event.currentTarget.value)}
    >
      {props.options.map(([value, label]) => (
        <option key={value} value={value}>
          {label}
        </option>
      ))}
    </select>
  );
}

// Browsers limit how often a page may change its address.
const SLIDER_MILLISECONDS = 120;

/** It follows the hand at once, and tells `onChange` a few times a second. */
export function Slider(props: {
  label: string;
  value: number;
  max: number;
  step: number;
  text: string;
  onChange: (value: number) => void;
}) {
  const [held, hold] = useState<number>();
  const input = useRef<HTMLInputElement>(null);
  const isHeld = held !== undefined;
  useEffect(() => {
    if (!isHeld) return;
    const timer = setTimeout(() => {
      props.onChange(input.current?.valueAsNumber ?? 0);
      hold(undefined);
    }, SLIDER_MILLISECONDS);
    return () => clearTimeout(timer);
  }, [isHeld]);
  return (
    <input
      ref={input}
      type="range"
      aria-label={props.label}
      max={props.max}
      step={props.step}
      value={held ?? props.value}
      aria-valuetext={props.text}
      onInput={(event) => hold(event.currentTarget.valueAsNumber)}
    />
  );
}

/** The slash key moves the focus here. */
export function SearchBox(props: { label: string; value: string; onChange: (value: string) => void }) {
  const input = useRef<HTMLInputElement>(null);
  useLayoutEffect(() => {
    const focus = (event: KeyboardEvent) => {
      if (event.key === "/" && !(event.target as Element).matches("input:not([type=checkbox]), textarea")) {
        event.preventDefault();
        input.current?.focus();
      }
    };
    addEventListener("keydown", focus);
    return () => removeEventListener("keydown", focus);
  }, []);
  return (
    <label class="field">
      <Search />
      <input
        ref={input}
        type="search"
        placeholder={props.label}
        aria-label={props.label}
        value={props.value}
        onInput={(event) => props.onChange(event.currentTarget.value)}
      />
      <kbd aria-hidden>/</kbd>
    </label>
  );
}

const MOST_UNFILTERED = 12;

/** A button that opens a list of checkboxes. */
export function Picker(props: {
  label: string;
  options: { value: string; label: ComponentChildren; count?: number }[];
  chosen: string[];
  onToggle: (value: string) => void;
}) {
  const [isOpen, setOpen] = useState(false);
  const [wanted, want] = useState("");
  const box = useRef<HTMLDivElement>(null);
  useEffect(() => {
    if (!isOpen) return;
    const listening = new AbortController();
    const leave = (event: Event) => box.current?.contains(event.target as Node) || setOpen(false);
    const dismiss = (event: KeyboardEvent) => {
      if (event.key !== "Escape") return;
      setOpen(false);
      box.current?.querySelector("button")?.focus();
    };
    addEventListener("pointerdown", leave, listening);
    addEventListener("keyup", leave, listening);
    addEventListener("keydown", dismiss, listening);
    return () => listening.abort();
  }, [isOpen]);
  const isWanted = ({ value, label }: (typeof props.options)[number]) =>
    `${value} ${typeof label === "string" ? label : ""}`.toLowerCase().includes(wanted.toLowerCase());
  return (
    <div class="picker" ref={box}>
      <button type="button" aria-expanded={isOpen} onClick={() => setOpen(!isOpen)}>
        {props.label}
        {props.chosen.length > 0 && <span class="count">{props.chosen.length}</span>}
        <ChevronDown />
      </button>
      {isOpen && (
        <fieldset aria-label={props.label}>
          {props.options.length > MOST_UNFILTERED && (
            <input
              type="search"
              placeholder="Find"
              aria-label="Find"
              value={wanted}
              onInput={(event) => want(event.currentTarget.value)}
            />
          )}
          {props.options.filter(isWanted).map(({ value, label, count }) => (
            <label key={value}>
              <input
                type="checkbox"
                checked={props.chosen.includes(value)}
                onChange={() => props.onToggle(value)}
              />
              <span>{label}</span>
              <small>{count}</small>
            </label>
          ))}
          {!props.options.length && <p class="muted">No run has any.</p>}
        </fieldset>
      )}
    </div>
  );
}
