"""The conda packages in a prefix. Run on a prefix, it saves their licences before a cache is emptied."""

import json
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, eq=False)
class Package:
    prefix: Path
    name: str
    version: str
    build: str
    licence: str
    files: tuple[str, ...]
    unpacked: Path

    def find(self, pattern: str) -> list[Path]:
        """Its files whose paths below the prefix hold the regular expression."""
        return [self.prefix / name for name in filter(re.compile(pattern).search, self.files)]

    def saved_terms(self) -> Path:
        """A folder with the package's licence texts, if it has any, and its `about.json`."""
        folder = self.prefix / "conda-licences" / f"{self.name}-{self.version}-{self.build}"
        info = self.unpacked / "info"
        if not (folder / "about.json").exists() and (info / "about.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            if (info / "licenses").exists():
                shutil.copytree(info / "licenses", folder / "licenses", dirs_exist_ok=True)
            shutil.copy(info / "about.json", folder)
        return folder


def installed(prefix: Path) -> list[Package]:
    records = (json.loads(path.read_text()) for path in sorted(prefix.glob("conda-meta/*.json")))
    return [
        Package(
            prefix,
            record["name"],
            record["version"],
            record["build"],
            record.get("license", ""),
            tuple(record["files"]),
            Path(record["link"]["source"]),
        )
        for record in records
    ]


if __name__ == "__main__":
    for package in installed(Path(sys.argv[1])):
        package.saved_terms()
