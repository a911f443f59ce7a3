"""Showing a Job's output, through all replacements of its pods, until it ends."""

import logging
import subprocess
import threading
import time
from collections.abc import Callable, Iterator

from determined_lite._internal.launch.kubernetes.kubectl import KubectlError
from determined_lite._internal.launch.kubernetes.manifests import (
    CONTAINER,
    FINAL_EXIT_CODES,
    NAME_LABEL,
    UID_LABEL,
)
from determined_lite._internal.launch.kubernetes.settings import Manifest
from determined_lite._internal.launch.kubernetes.submit import (
    POLL_SECONDS,
    Submitted,
    has_ended,
    true_conditions,
)
from determined_lite._internal.stopping.exit_code import EXIT_CANCELLED, EXIT_PREEMPTED

logger = logging.getLogger(__name__)

_INDEX_ANNOTATION = "batch.kubernetes.io/job-completion-index"
_LONGEST_POLL_SECONDS = 10.0
_MOST_FAILED_POLLS = 100  # in a row, which takes about a quarter of an hour


class _PodLog:
    """Copies a pod's output. The cluster cuts long streams, so a new one continues after the last line."""

    def __init__(self, job: Submitted, pod: str, write: Callable[[str], object]) -> None:
        self._command = job.kubectl.command(
            "logs", pod, f"--container={CONTAINER}", "--follow", "--timestamps"
        )
        self._write = write
        self._last_time = ""
        self._stream: tuple[subprocess.Popen[bytes], threading.Thread] | None = None
        self._is_last_stream = False

    def keep_open(self, *, pod_has_ended: bool) -> None:
        if self._is_last_stream or (self._stream and self._stream[1].is_alive()):
            return
        self._is_last_stream = pod_has_ended
        process = subprocess.Popen(
            [*self._command, *([f"--since-time={self._last_time}"] if self._last_time else [])],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        self._stream = process, threading.Thread(target=self._copy, args=(process,), daemon=True)
        self._stream[1].start()

    def _copy(self, process: subprocess.Popen[bytes]) -> None:
        shown_until = self._last_time
        with process:
            assert process.stdout is not None and process.stderr is not None
            for line in process.stdout:
                moment, _, text = line.decode(errors="replace").partition(" ")
                if moment[:1].isdigit() and moment > shown_until:
                    self._last_time = moment
                    self._write(text.removesuffix("\n"))
            if self._is_last_stream and not self._last_time and (error := process.stderr.read()):
                logger.warning("A pod's output cannot be read: %s", error.decode(errors="replace").strip())

    def wait(self) -> None:
        if self._stream:
            self._stream[1].join(_LONGEST_POLL_SECONDS if not self._is_last_stream else None)

    def close(self) -> None:
        if self._stream:
            self._stream[0].kill()
            self._stream[1].join()


class Follower:
    def __init__(self, job: Submitted, write: Callable[[str], object]) -> None:
        """`write` gets each line of output, on any thread."""
        self._job = job
        self._write = write
        self._logs: dict[str, _PodLog] = {}
        self._exit_codes: dict[str, int] = {}  # by pod, in the order in which they were seen to end
        self._news: set[str] = set()
        self._failed_polls = 0

    def run(self) -> int:
        """Returns the exit code of the pod that decided the Job's end."""
        pause = POLL_SECONDS
        try:
            while (code := self._poll()) is None:
                time.sleep(pause)
                pause = min(pause * 1.05, _LONGEST_POLL_SECONDS)
            return code
        finally:
            for log in self._logs.values():
                log.close()

    def _poll(self) -> int | None:
        kubectl, name, uid = self._job.kubectl, self._job.name, self._job.uid
        try:
            found = kubectl.select("jobs,pods", f"--selector={NAME_LABEL}={name}")
        except KubectlError as error:  # The control plane may be away briefly.
            self._failed_polls += 1
            if self._failed_polls == _MOST_FAILED_POLLS:
                raise
            if self._failed_polls == 1:
                logger.warning("%s", error)
            return None
        self._failed_polls = 0
        job = next((it for it in found if it["metadata"]["uid"] == uid), None)
        pods = [it for it in found if it["kind"] == "Pod" and it["metadata"]["labels"][UID_LABEL] == uid]
        self._watch(pods)
        if job is None:
            return self._end(pods, "was deleted.", EXIT_CANCELLED) if all(map(has_ended, pods)) else None
        conditions = true_conditions(job)
        if "Complete" in conditions:
            return self._end(pods, "has completed.", 0)
        if "Failed" in conditions:
            code, cause = self._failure_code(), conditions["Failed"].get("message")
            return self._end(pods, "was stopped." if code == EXIT_CANCELLED else f"has failed: {cause}", code)
        if "Suspended" in conditions:
            self._tell(f"Job {name} is suspended, and waits to be admitted.")
        elif not pods:
            self._tell_warnings()
        return None

    def _watch(self, pods: list[Manifest]) -> None:
        for pod in sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"]):
            name, state = pod["metadata"]["name"], _state(pod)
            for obstacle in _obstacles(pod):
                self._tell(f"Pod {name} waits: {obstacle}")
            if state.keys() & {"running", "terminated"}:
                if name not in self._logs:
                    self._logs[name] = _PodLog(self._job, name, self._writer(pod))
                self._logs[name].keep_open(pod_has_ended="terminated" in state)
            if "terminated" in state:
                self._exit_codes[name] = code = state["terminated"]["exitCode"]
                # For an image without det-lite or a pod that ran out of memory, only this says so.
                cause = state["terminated"].get("message") or state["terminated"].get("reason")
                if code:
                    detail = f": {cause}" if cause not in (None, "Error") else "."
                    self._tell(f"Pod {name} exited with code {code}{detail}")

    def _writer(self, pod: Manifest) -> Callable[[str], object]:
        index = pod["metadata"]["annotations"][_INDEX_ANNOTATION]
        return self._write if index == "0" else lambda line: self._write(f"[{index}] {line}")

    def _tell_warnings(self) -> None:
        """Only its events say why a Job has no pods, as when a quota is used up."""
        selector = f"--field-selector=involvedObject.uid={self._job.uid},type=Warning"
        try:
            for event in self._job.kubectl.select("events", selector)[-1:]:
                self._tell(f"Job {self._job.name} waits: {event['message']}")
        except KubectlError as error:
            self._tell(str(error))

    def _tell(self, news: str) -> None:
        if news not in self._news:
            self._news.add(news)
            logger.info("%s", news)

    def _failure_code(self) -> int:
        codes = [code for code in reversed(self._exit_codes.values()) if code not in (0, EXIT_PREEMPTED)]
        return min(codes, key=lambda code: code not in FINAL_EXIT_CODES, default=1)

    def _end(self, pods: list[Manifest], outcome: str, code: int) -> int:
        for log in self._logs.values():
            log.wait()
        self._watch(pods)  # A stream that was still open may have been cut.
        for log in self._logs.values():
            log.wait()
        logger.info("Job %s %s", self._job.name, outcome)
        return code


def _state(pod: Manifest) -> Manifest:
    statuses = pod["status"].get("containerStatuses", ())
    return next((status["state"] for status in statuses if status["name"] == CONTAINER), {})


def _obstacles(pod: Manifest) -> Iterator[str]:
    """Why a pod does not start, such as a lack of GPUs, an image or a Secret."""
    for condition in pod["status"].get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            yield condition.get("message", "it has no node.")
    if message := _state(pod).get("waiting", {}).get("message"):
        yield message
