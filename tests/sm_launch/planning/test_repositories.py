import base64
import http.server
import io
import json
import os
import subprocess
import tarfile
import threading

import boto3
import pytest
from sagemaker.workflow.parameters import ParameterString

from sm_launch import JobError, make_estimator
from sm_launch.config.layers import combine
from sm_launch.config.origins import describe_origins
from sm_launch.estimators.session import make_session
from sm_launch.home import home
from sm_launch.prepare import prepare
from sm_launch.spec import make_spec
from tests.estimators.test_factories import uploaded_bundle
from tests.support import ROLE, write

TOKEN = "q7Lm2xW9pR4t"
ARCHIVE = "s3://code/v1/sourcedir.tar.gz"


def git(folder, *words):
    command = ["git", "-C", folder, "-c", "user.name=a", "-c", "user.email=a@example.com", *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def commit(folder, text):
    write(folder / "src" / "train.py", text)
    git(folder, "add", ".")
    git(folder, "commit", "-m", text)
    return git(folder, "rev-parse", "HEAD")


@pytest.fixture
def repository(tmp_path):
    folder = write(tmp_path / "repository" / "common" / "tools.py", "").parents[1]
    git(folder, "init", "-b", "trunk")
    commit(folder, "first = 1")
    git(folder, "tag", "-a", "v1", "-m", "v1")
    return folder


def test_the_branch_tag_or_commit_is_shipped(repository):
    def script(**config):
        job = {"script": "src/train.py", "git_config": {"repo": repository, **config}}
        return prepare(make_spec(job)).contents["train.py"].read_text().strip()

    assert script() == "first = 1"
    second = commit(repository, "second = 2")
    commit(repository, "third = 3")
    write(repository / "src" / "train.py", "uncommitted = 4")
    assert script() == script(branch="trunk") == "third = 3"
    assert script(branch="v1") == "first = 1"
    assert script(branch="trunk", commit=second) == script(commit=second[:8]) == "second = 2"
    for config, message in [({"branch": "v2"}, "cannot get v2"), ({"commit": "abcdef1"}, "no such commit")]:
        with pytest.raises(JobError, match=message):
            script(**config)


def test_a_job_files_paths_are_in_the_repository(repository, tmp_path):
    text = "git_config: {repo: ../repository}\nsource_dir: ./src\nscript: train.py\ndependencies: [common]"
    write(tmp_path / "jobs" / "train.py", "not this one")
    job = write(tmp_path / "jobs" / "job.yaml", text)
    prepared = prepare(combine(job, {}))
    assert {"train.py", "common/tools.py"} <= prepared.contents.keys()
    assert f"at {git(repository, 'rev-parse', 'HEAD')[:12]}" in prepared.describe()
    with pytest.raises(JobError, match=r"has no script ./src/trian.py. Did you mean train.py\?"):
        prepare(combine(job, {"script": "trian.py"}))


def test_a_committed_link_does_not_ship_this_machines_files(repository, tmp_path):
    job = make_spec({"script": "src/train.py", "git_config": {"repo": repository}})
    (repository / "src" / "tools.py").symlink_to("../common/tools.py")
    commit(repository, "second = 2")
    assert "tools.py" in prepare(job).contents
    (repository / "src" / "notes.txt").symlink_to(write(tmp_path / "diary.txt", "private"))
    commit(repository, "third = 3")
    with pytest.raises(JobError, match=r"notes\.txt is a link out of the repository"):
        prepare(job)


def test_an_estimator_submits_a_repositorys_shell_script(repository, aws):
    write(repository / "src" / "run.sh", "python train.py")
    commit(repository, "import transformers")
    source = {"entry_point": "run.sh", "source_dir": "./src", "dependencies": ["common"]}
    estimator = make_estimator(**source, git_config={"repo": str(repository)}, instance_type="ml.g5.xlarge", role=ROLE)
    estimator.fit(wait=False)
    assert "huggingface" in estimator.training_image_uri()
    assert {"run.sh", "train.py", "common"} <= set(os.listdir(estimator.source_dir))


@pytest.fixture
def private_address(repository):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            login = base64.b64decode(self.headers.get("Authorization", "Basic ")[6:]).decode()
            if not login.endswith(f":{TOKEN}"):
                self.wfile.write(b'HTTP/1.0 401 No\r\nWWW-Authenticate: Basic realm="git"\r\n\r\n')
                return
            path, _, query = self.path.partition("?")
            request = {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": self.command}
            request["CONTENT_TYPE"] = self.headers.get("Content-Type", "")
            served = {**os.environ, "GIT_PROJECT_ROOT": str(repository), "GIT_HTTP_EXPORT_ALL": "1", **request}
            answer = subprocess.run(["git", "http-backend"], env=served, input=body, capture_output=True)
            self.wfile.write(b"HTTP/1.0 200 OK\r\n" + answer.stdout)

        do_POST = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}/.git"
        server.shutdown()


def test_a_login_reaches_git_and_nothing_else(private_address):
    plain, with_login = f"http://{private_address}", f"http://me:{TOKEN}@{private_address}"
    for config in [
        {"repo": plain, "token": TOKEN, "2FA_enabled": True},
        {"repo": plain, "username": "me", "password": TOKEN},
        {"repo": with_login},
    ]:
        spec = combine(make_spec({"script": "src/train.py", "git_config": config}), {})
        prepared = prepare(spec)
        shown = [repr(spec), json.dumps(prepared.plan.as_json()), describe_origins(spec, prepared.plan)]
        assert "train.py" in prepared.contents and TOKEN not in "".join([*shown, str(prepared.contents)])
    assert not any(TOKEN.encode() in path.read_bytes() for path in home().rglob("*") if path.is_file())
    with pytest.raises(JobError, match="needs a token") as refused:
        prepare(make_spec({"script": "src/train.py", "git_config": {"repo": f"http://wrong1@{private_address}"}}))
    assert "wrong1" not in str(refused.value)


def test_a_token_of_the_wrong_type_is_not_shown():
    with pytest.raises(JobError) as refused:
        make_spec({"git_config": {"repo": "r", "token": ["plain-words"]}})
    assert "git_config.token" in str(refused.value) and "plain-words" not in str(refused.value)


def put_archive(files):
    packed, s3 = io.BytesIO(), boto3.client("s3")
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    s3.create_bucket(Bucket="code")
    s3.put_object(Bucket="code", Key="v1/sourcedir.tar.gz", Body=packed.getvalue())


def test_the_archive_that_is_in_s3_now_is_shipped(aws, tmp_path):
    job = write(tmp_path / "job.yaml", f"source_dir: {ARCHIVE}\nscript: train.py")
    for text in (b"first = 1", b"second = 2"):
        put_archive({"./train.py": text})
        prepared = prepare(combine(job, {}))
        assert prepared.contents["train.py"].read_bytes() == text
        assert ARCHIVE in prepared.describe()


def test_an_estimator_reads_the_archive_with_its_own_session(aws, monkeypatch):
    files = {"jobs/train.py": b"import tools", "tools.py": b"size = 1", "requirements.txt": b"tqdm"}
    put_archive(files)
    call = {"entry_point": "jobs/train.py", "instance_type": "ml.g5.xlarge", "role": ROLE}
    session = make_session("us-east-1")
    with monkeypatch.context() as patch:
        patch.delattr("sm_launch.aws.clients.client")
        estimator = make_estimator(**call, source_dir=ARCHIVE, sagemaker_session=session)
    estimator.fit(wait=False)
    assert files.items() <= uploaded_bundle(aws["CreateTrainingJob"]).items()
    with pytest.raises(JobError, match="source_dir cannot be a pipeline's parameter"):
        make_estimator(**call, source_dir=ParameterString("code", ARCHIVE))


def test_an_archive_that_cannot_be_used_is_refused(aws):
    put_archive({"../train.py": b""})
    causes = {ARCHIVE: "points outside", "s3://code/v1/": "is a prefix", "s3://code/v2.tar.gz": "cannot be read"}
    for uri, cause in causes.items():
        with pytest.raises(JobError, match=cause):
            prepare(make_spec({"script": "train.py", "source_dir": uri}))
    assert not list(home().rglob("train.py"))
