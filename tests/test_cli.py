"""The `caravan` command: its flags, its messages and how it launches a program."""

import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

from tests.support.lab import CLIENT_ENVIRONMENT, address_list, assert_computed_on
from tests.support.models import buffers_mib
from tests.support.sockets import closed_address
from tools.process import poll
from tools.programs import BIN_DIR, BUILD_DIR, CARAVAN
from tools.traffic import DEBUG

PLUGIN = BUILD_DIR / "lib" / "libggml-caravan.so"
LIBRARIES = [PLUGIN.name, "libcaravan-preload.so"]


def install(lab, folder, libraries=LIBRARIES):
    """Has the lab use a copy of the build."""
    for part in ("bin", "lib"):
        (lab.folder / folder / part).mkdir(parents=True)
    lab.caravan_path = shutil.copy(CARAVAN, lab.folder / folder / "bin")
    for name in libraries:
        shutil.copy(BUILD_DIR / "lib" / name, lab.folder / folder / "lib")


@pytest.mark.parametrize("command", ["", "worker", "run", "status", "doctor", "key"])
def test_help_goes_to_stdout(lab, command):
    result = lab.caravan(*command.split(), "--help")
    assert (result.status, result.log) == (0, "")
    assert result.output.startswith(f"usage: caravan {command}")


def test_the_version(lab):
    assert re.fullmatch(r"caravan \d+\.\d+\.\d+\nfor llama\.cpp .*\n", lab.caravan("--version").output)


def test_no_command_is_a_mistake(lab):
    result = lab.caravan()
    assert (result.status, result.output) == (2, "")
    assert result.log.startswith("usage: caravan")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("wroker", "unknown command 'wroker'"),
        ("worker --frobnicate", "unknown option '--frobnicate'"),
        ("worker 50052", "unexpected '50052'"),
        ("worker -p", "-p needs a value"),
        ("worker -p 70000", "--port must be a whole number from 0 to 65535, not '70000'"),
        ("worker -p -1", "--port must be"),
        ("worker -t 0", "--threads must be"),
        ("worker -m 2G", "--mem (in MiB) must be"),
        ("worker -H 127.0.0.1:50052", "the port goes in --port"),
        ("worker --cpu-engine fast", "--cpu-engine must be caravan or ggml, not 'fast'"),
        ("run --frobnicate -- true", "unknown option '--frobnicate'"),
        ("run --local 1", "no program is named"),
        ("run -- true", "no workers were found (CARAVAN_DISCOVERY is off)"),
        ("run --rpc", "--rpc needs a value"),
        ("run -- true --rpc", "--rpc needs a value"),
        ("run --local many -- true", "--local must be"),
        ("run --local 17 -- true", "--local must be"),
        ("worker --metrics 70000", "--metrics takes PORT, HOST:PORT or [IPV6]:PORT, not '70000'"),
        ("worker --metrics ::1:9100", "--metrics takes"),
        ("worker --metrics :9100", "--metrics takes"),
        ("status box1", "unexpected 'box1'"),
        ("doctor box1", "unexpected 'box1'"),
        ("key", "takes show, set or new"),
        ("key forget", "takes show, set or new"),
        ("key set c2VjcmV0", "a key is never an argument"),
    ],
)
def test_bad_arguments_get_one_line(lab, arguments, message):
    result = lab.caravan(*arguments.split())
    assert message in result.refusal()
    assert result.status == 2


@pytest.mark.parametrize(
    ("variable", "value"),
    [("CARAVAN_TRANSPORT", "pigeon"), ("CARAVAN_WIRE_TYPE", "f8"), ("CARAVAN_TRACE", "no/such/folder")],
)
def test_a_bad_variable_gets_one_line(lab, dense, variable, value):
    refusal = lab.attempt([lab.worker()], *dense.completion(), env={variable: value}).refusal()
    assert variable in refusal
    assert value in refusal


def test_a_worker_takes_the_long_flags_of_rpc_server(lab, dense):
    flags = "--host 127.0.0.1 --port 0 --device CPU --threads 2 --mem 300 --cache -c"
    worker = lab.worker(*flags.split())
    assert re.search(r"CPU: .*, 300 MiB \(300 free\), 2 threads", worker.log())
    dense.recite(lab, [worker], "-fit", "off")


def test_a_port_in_use_gets_one_line(lab):
    worker = lab.worker()
    refusal = lab.caravan("worker", "-d", "CPU", "-p", worker.port).refusal()
    assert refusal == f"cannot listen on {worker.address}: Address already in use"


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_worker_stops_cleanly_on_a_signal(lab, signal_number):
    process = lab.worker().process.popen
    process.send_signal(signal_number)
    assert process.wait(10) == 0


@pytest.mark.parametrize(
    ("script", "status"), [("exit 0", 0), ("exit 42", 42), ("kill -TERM $$", -signal.SIGTERM)]
)
def test_the_status_of_the_program_is_passed_on(lab, script, status):
    assert lab.caravan("run", "--local", 1, "--", "sh", "-c", script).status == status


def test_the_program_keeps_its_arguments_and_its_input(lab):
    script = ["sh", "-c", 'cat; printf "<%s>" "$@"', "sh", "a b", "--rpc", "", "", "--local", "--"]
    assert lab.caravan("run", "--", *script, input=b"in").output == "in<a b><><--local><-->"


@pytest.mark.parametrize(("program", "status"), [("no-such-program", 127), ("/", 126)])
def test_a_program_that_cannot_run_gets_one_line(lab, program, status):
    result = lab.caravan("run", "--rpc", "", "--", program)
    assert result.refusal().startswith(f"cannot run '{program}'")
    assert result.status == status


@pytest.mark.parametrize("way", ["--rpc {}", "-rpc {}", "--rpc={}", "LLAMA_ARG_RPC", "CARAVAN_RPC"])
def test_an_existing_command_line_names_the_workers(lab, dense, way):
    workers = lab.workers(2)
    if way.startswith("-"):
        options, env = way.format(address_list(workers)).split(), {"LLAMA_ARG_RPC": closed_address(lab)}
    else:
        options, env = [], {way: address_list(workers)}
    result = lab.caravan("run", "--", *dense.completion(*options), env=env | DEBUG)
    dense.assert_recited(result)
    assert_computed_on(workers, result.log)


def test_a_script_that_starts_the_program_uses_the_workers(lab, dense):
    dense.assert_recited(lab.run([lab.worker()], "sh", "-c", '"$@"; true', "sh", *dense.completion()))


def test_the_plugin_works_without_the_launcher(lab, dense):
    workers = lab.workers(2)
    env = {"GGML_BACKEND_PATH": PLUGIN, "CARAVAN_RPC": address_list(workers)}
    result = lab.run_locally(*dense.completion("-dev", "RPC0,RPC1"), env=env | DEBUG)
    dense.assert_recited(result)
    assert_computed_on(workers, result.log)


def test_the_plugin_without_workers_does_not_run_locally(lab, dense):
    program, *arguments = dense.completion("-dev", "RPC0")
    env = {"GGML_BACKEND_PATH": PLUGIN} | CLIENT_ENVIRONMENT
    assert "set CARAVAN_RPC" in lab.execute([BIN_DIR / program, *arguments], env=env).refusal()


def processes_of(lab):
    def has_home(environ):
        try:
            return f"CARAVAN_HOME={lab.home}\0".encode() in environ.read_bytes()
        except OSError:
            return False

    return [environ.parent.name for environ in Path("/proc").glob("[0-9]*/environ") if has_home(environ)]


def test_local_workers_follow_the_named_ones(lab, dense):
    named = lab.worker()
    result = lab.caravan(
        "run", "--local", 2, "--rpc", named.address, "--", *dense.completion("-v"), env=DEBUG
    )
    dense.assert_recited(result)
    assert_computed_on([named], result.log)
    assert len([name for name in buffers_mib(result.log, "model") if name.startswith("RPC")]) == 3
    assert f"using device RPC0 ({named.address} " in result.log


def test_local_workers_end_with_a_program_that_is_killed(lab):
    program = [sys.executable, "-c", "import signal; print('started', flush=True); signal.pause()"]
    process = lab.start([CARAVAN, "run", "--local", 2, "--", *program], env=CLIENT_ENVIRONMENT)
    process.await_log("started")
    assert len(processes_of(lab)) == 3
    process.popen.kill()
    assert poll(lambda: not processes_of(lab))


def test_paths_with_spaces(lab, dense):
    install(lab, "my checkout/the build")
    lab.env["CARAVAN_HOME"] = lab.folder / "my home"
    result = dense.recite(lab, [lab.worker()])
    assert "my checkout/the build/lib" in result.log
    local = lab.caravan("run", "--local", 1, "--", *dense.completion(), env=DEBUG)
    dense.assert_recited(local)
    assert local.traffic.messages("RUN")


@pytest.mark.parametrize("missing", LIBRARIES)
def test_a_missing_library_stops_the_run(lab, dense, missing):
    install(lab, "build", [name for name in LIBRARIES if name != missing])
    refusal = lab.caravan("run", "--local", 1, "--", *dense.completion()).refusal()
    assert "cannot load the plugin" in refusal
    assert missing in refusal


def test_a_llama_program_that_cannot_load_plugins_does_not_run_locally(lab):
    program = shutil.copy(shutil.which("true"), lab.folder / "llama-static")
    assert "llama-static cannot use workers" in lab.caravan("run", "--rpc", "", "--", program).refusal()
