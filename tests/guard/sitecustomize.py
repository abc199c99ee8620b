"""For the tests and every Python process that they start: refuse and record each reach for AWS, and start quickly."""

import atexit
import gc
import os
import re
import sys

HERE = os.path.dirname(os.path.abspath(__file__))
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
