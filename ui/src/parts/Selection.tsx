import { ChartLine, Tag, X } from "lucide-preact";
import { useState } from "preact/hooks";
import { comparePath } from "../address";
import { useCanWrite } from "../api";
import { TagDialog } from "./dialogs";

export const MOST_COMPARED = 100;

/** The bar that offers what can be done with the selected runs. */
export function Selection({ names, onClear }: { names: string[]; onClear: () => void }) {
  const [isTagging, setTagging] = useState(false);
  const canWrite = useCanWrite();
  if (!names.length) return null;
  return (
    <section class="selection" aria-label="Selection">
      <strong>{names.length} selected</strong>
      <a class="button primary" href={comparePath(names.slice(0, MOST_COMPARED))}>
        <ChartLine />
        {names.length > MOST_COMPARED ? `Compare the first ${MOST_COMPARED}` : "Compare"}
      </a>
      {canWrite && (
        <button type="button" onClick={() => setTagging(true)}>
          <Tag />
          Tag
        </button>
      )}
      <button type="button" class="icon" aria-label="Clear the selection" onClick={onClear}>
        <X />
      </button>
      {isTagging && <TagDialog runs={names} onClose={() => setTagging(false)} />}
    </section>
  );
}
