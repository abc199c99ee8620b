"""For the tests and every Python process that they start: refuse and record each reach for AWS, and start quickly."""

import _imp
import atexit
import contextlib
import gc
import marshal
import os
import re
import sys
from importlib.machinery import PathFinder, SourceFileLoader

HERE = os.path.dirname(os.path.abspath(__file__))
SHARED = os.environ.get("SM_LAUNCH_TEST_SHARED")
AWS = re.compile(r"(^|\.)(amazonaws\.com(\.cn)?|amazon\.com|aws|aws\.dev)\.?$|^169\.254\.|^fd00:ec2:", re.IGNORECASE)


def refuse_aws(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "http.client.connect":
        host = arguments[1]
    else:
        return
    host = host.decode() if isinstance(host, bytes) else str(host)
    if AWS.search(host):
        # Libraries swallow connection errors, so the record is what fails the test.
        with open(os.environ["SM_LAUNCH_TEST_AWS_LOG"], "a") as log:
            log.write(f"{host} from {sys.argv}\n")
        raise ConnectionRefusedError(f"the tests may not reach {host}")


def follow_into_rehearsals(event, arguments):
    """A rehearsal does not get the shell's PYTHONPATH, by which this file is found."""
    if event == "subprocess.Popen" and isinstance(env := arguments[3], dict) and "SM_LAUNCH_TEST_AWS_LOG" in env:
        places = [place for place in env.get("PYTHONPATH", "").split(os.pathsep) if place]
        if HERE not in places:
            env["PYTHONPATH"] = os.pathsep.join([*places, HERE])


sys.addaudithook(refuse_aws)
sys.addaudithook(follow_into_rehearsals)

# Importing torch or Transformers makes millions of objects, none of them garbage, which Python would search again
# and again, and once more as it ends. A script is not spared that last search, which may close its files.
gc.set_threshold(200_000)
if "torch.distributed.launch" in getattr(sys, "orig_argv", ()):
    atexit.register(gc.freeze)
# The tests share the cores, so an idle OpenMP thread that spins would hold up the very thread that it waits for.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def once_a_session(key, compute):
    """What `compute` returns, which the first of the session's processes to need it leaves for the others."""
    path = os.path.join(SHARED, f"{sys.implementation.cache_tag}-{_imp.source_hash(0, key).hex()}")
    try:
        with open(path, "rb") as file:
            return marshal.loads(file.read())
    except (OSError, EOFError, ValueError):
        value = compute()
    # Some tests limit the size of files, or outlive the folder.
    with contextlib.suppress(OSError):
        with open(f"{path}.{os.getpid()}", "wb") as file:
            file.write(marshal.dumps(value))
        os.replace(file.name, path)
    return value


def source_to_code(loader, data, path, compile_source=SourceFileLoader.source_to_code, **options):
    """Each bundle has a new copy of entry_points/, which its launchers and workers would all compile."""
    if options or not isinstance(data, bytes) or "/entry_points/" not in str(path):
        return compile_source(loader, data, path, **options)
    code = once_a_session(data + b"%d" % sys.flags.optimize, lambda: compile_source(loader, data, path))
    _imp._fix_co_filename(code, str(path))
    return code


class TransformersIndex:
    """As it is imported, Transformers reads the source of all its models, twice, to learn what each exports."""

    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name == "transformers.utils.import_utils" else None
        if spec:
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (load(module), self.share(module))
        return spec

    def share(self, module):
        read = getattr(module, "create_import_structure_from_path", None)

        def read_once(path):
            if not str(path).endswith(("/transformers/models", "/transformers/models/__init__.py")):
                return read(path)
            return once_a_session(os.fsencode(path), lambda: read(path))

        if read:
            module.create_import_structure_from_path = read_once


if SHARED:
    SourceFileLoader.source_to_code = source_to_code
    sys.meta_path.insert(0, TransformersIndex())
