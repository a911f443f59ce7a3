import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { useAction } from "../api";
import { counted, titleOf } from "../format";
import type { Row } from "../types";
import { Problems } from "./messages";

/** A form that posts `body` to the server, and closes if that works. */
function ActionDialog(props: {
  title: string;
  action: string;
  body: (form: FormData) => object;
  confirm: string;
  isDangerous?: boolean;
  onClose: () => void;
  children: ComponentChildren;
}) {
  const dialog = useRef<HTMLDialogElement>(null);
  const action = useAction<object>(props.action);
  const close = () => dialog.current?.close();
  useLayoutEffect(() => dialog.current?.showModal(), []);
  return (
    <dialog ref={dialog} onClose={props.onClose} aria-label={props.title}>
      <form
        onSubmit={(event) => {
          event.preventDefault();
          action.mutate(props.body(new FormData(event.currentTarget)), { onSuccess: close });
        }}
      >
        <h2>{props.title}</h2>
        {props.children}
        <Problems error={action.error} />
        <div class="buttons">
          <button type="button" onClick={close}>
            Cancel
          </button>
          <button type="submit" class={props.isDangerous ? "danger" : "primary"} disabled={action.isPending}>
            {props.confirm}
          </button>
        </div>
      </form>
    </dialog>
  );
}

const tagsIn = (form: FormData, field: string) =>
  `${form.get(field)}`
    .split(",")
    .map((tag) => tag.trim())
    .filter(Boolean);

export function EditDialog(props: { run: Row; onClose: () => void }) {
  // Only what the user has changed is sent, so that somebody else's change in the meantime stays.
  const run = useRef(props.run).current;
  const body = (form: FormData) => {
    const tags = tagsIn(form, "tags");
    const changed = (field: "note" | "display_name") =>
      form.get(field) === (run[field] ?? "") ? null : form.get(field);
    return {
      runs: [run.name],
      add_tags: tags.filter((tag) => !run.tags.includes(tag)),
      remove_tags: run.tags.filter((tag) => !tags.includes(tag)),
      note: changed("note"),
      display_name: changed("display_name"),
    };
  };
  return (
    <ActionDialog title="Edit run" action="annotate" body={body} confirm="Save" onClose={props.onClose}>
      <label>
        Name <small>Commands keep using “{run.name}”.</small>
        <input name="display_name" defaultValue={run.display_name ?? ""} placeholder={run.name} />
      </label>
      <label>
        Tags <small>Separate them with commas.</small>
        <input name="tags" defaultValue={run.tags.join(", ")} />
      </label>
      <label>
        Note
        <textarea name="note" rows={4} defaultValue={run.note ?? ""} />
      </label>
    </ActionDialog>
  );
}

export function TagDialog({ runs, onClose }: { runs: string[]; onClose: () => void }) {
  const body = (form: FormData) => ({
    runs,
    add_tags: tagsIn(form, "add"),
    remove_tags: tagsIn(form, "remove"),
  });
  return (
    <ActionDialog
      title={`Tag ${counted(runs.length, "run")}`}
      action="annotate"
      body={body}
      confirm="Save"
      onClose={onClose}
    >
      <label>
        Add tags <small>Separate them with commas.</small>
        <input name="add" />
      </label>
      <label>
        Remove tags
        <input name="remove" />
      </label>
    </ActionDialog>
  );
}

export function StopDialog({ run, onClose }: { run: Row; onClose: () => void }) {
  return (
    <ActionDialog
      title={`Stop ${titleOf(run)}?`}
      action="stop"
      body={() => ({ run: run.name })}
      confirm="Stop the run"
      isDangerous
      onClose={onClose}
    >
      <p>
        The script is asked to save and end, and is not restarted.{" "}
        {run.experiment
          ? "This ends one trial, and the search goes on."
          : "To continue it later, start its command again."}
      </p>
    </ActionDialog>
  );
}
