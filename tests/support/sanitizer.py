"""Running under `make test SANITIZE=1` or `make races`."""

import re

from tools.programs import CARAVAN, run

# The libraries that must be loaded first into any program that loads the plugin; none in a plain build.
RUNTIME = re.findall(r"lib[at]san\S* => (\S+)", run(["ldd", CARAVAN]).stdout)

SANITIZED = bool(RUNTIME)

REPORT = r"(ERROR|WARNING|FATAL): \w+Sanitizer|: runtime error: "
