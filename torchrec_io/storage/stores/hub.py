"""Repositories on the Hugging Face Hub, which rations its API: one call finds the commit, and one lists a folder."""

from __future__ import annotations

import functools
import re
from collections.abc import Generator, Mapping
from typing import Any, NamedTuple, Self
from urllib.parse import quote, unquote, urlsplit

from ..retries import BadStatus, retried_by_client, retrying
from .base import BLOCK, FOLDER, Entry, Info, Location
from .replies import SILENT_SECONDS, first_byte, from_byte, range_header

_URL = re.compile(
    r"hf://(?:(datasets|spaces|models)/)?([^/@]+/[^/@]+)(?:@(refs/(?:convert/[\w.-]+|pr/\d+)|[^/]+))?(?:/(.*))?", re.S
)


class _Parts(NamedTuple):
    kind: str
    repository: str
    revision: str
    path: str


class HubLocation(Location):
    """Once it has been listed or looked at, it stays at that commit, in any process."""

    _commit = ""
    _forwarded = ""  # Where the Hub has sent us for the bytes. Going there at once spares a request of the quota.

    def moved(self, head: str) -> Self:
        other = super().moved(head)
        other._commit = other._forwarded = ""
        return other

    def info(self) -> Info:
        folder, _, name = self._parts().path.rpartition("/")
        self._commit = self._search_commit()
        if found := self._tree(folder).get(name) if name else FOLDER:
            return found
        raise FileNotFoundError(f"commit {self._commit} has no such file")

    def listing(self, start: str = "") -> list[Entry]:
        self._commit = self._search_commit()
        entries = self._entries(self._tree(self._parts().path).items())
        for entry in entries:
            vars(entry.location)["_commit"] = self._commit
        return entries

    def read(self, start: int, stop: int, expected: Info) -> Generator[bytes, None, None]:
        kind, repository, _, path = self._parts()
        headers, reply = {"Accept-Encoding": "identity", **range_header(start, min(stop, start + BLOCK))}, None
        if forwarded := self._forwarded:
            try:
                reply = self._get(forwarded, headers)
            except BadStatus as error:
                if error.status >= 429:
                    raise
        if reply is None:  # Such an address is signed for a while only.
            root = f"{self._endpoint()}/{'' if kind == 'models' else kind + '/'}{repository}"
            reply = self._get(url := f"{root}/resolve/{self._commit}/{quote(path)}", headers)
            self._forwarded = "" if urlsplit(str(reply.url)).netloc == urlsplit(url).netloc else str(reply.url)
        yield from from_byte(start, first_byte(reply.status_code, reply.headers, "", start, expected), [reply.content])

    def upload(self, local: str) -> None:
        with retried_by_client():
            super().upload(local)
        self.search.forget()

    def _parts(self) -> _Parts:
        if not (found := _URL.fullmatch(self.url)):
            raise ValueError("a URL of the Hub is hf://datasets/owner/name/path, with @revision after the name if any")
        return _Parts(found[1] or "models", found[2], unquote(found[3] or "main"), (found[4] or "").strip("/"))

    def _search_commit(self) -> str:
        url = f"{self._api()}/revision/{quote(self._parts().revision, safe='')}?expand=sha"
        return self.search.once(url, lambda: retrying(self, lambda: self._get(url).json()["sha"]))

    def _tree(self, folder: str) -> dict[str, Info]:
        first = f"{self._api()}/tree/{self._commit}/{quote(folder, safe='')}".rstrip("/")

        def listed() -> dict[str, Info]:
            found, url = {}, first
            try:
                while url:
                    reply = retrying(self, functools.partial(self._get, url))
                    for item in reply.json():
                        info = FOLDER if item["type"] == "directory" else Info(item["size"], item["oid"])
                        found[item["path"].rpartition("/")[2]] = info
                    url = reply.links.get("next", {}).get("url", "")
            except FileNotFoundError:
                if found:
                    raise ConnectionError("a page of the listing is missing") from None
            return found

        return self.search.once(first, listed)

    def _api(self) -> str:
        return "{}/api/{}/{}".format(self._endpoint(), *self._parts()[:2])

    def _endpoint(self) -> str:
        from huggingface_hub import constants

        return (self._own_options().get("endpoint") or constants.ENDPOINT).rstrip("/")

    def _get(self, url: str, headers: Mapping[str, str] | None = None) -> Any:
        """One request in the library's session, which has the user's proxies. The token goes to the Hub alone."""
        from huggingface_hub.utils import build_hf_headers, get_session

        is_hub = urlsplit(url).netloc == urlsplit(self._endpoint()).netloc
        own = build_hf_headers(token=self._own_options().get("token")) if is_hub else {}
        reply = get_session().get(url, headers={**own, **(headers or {})}, timeout=SILENT_SECONDS)
        if reply.status_code >= 300:
            raise BadStatus(reply.status_code, reply.headers, reply.headers.get("X-Error-Message", ""))
        return reply
