"""How a script uses a host's GPUs: as one worker of a group, all in one process, or with workers that it starts."""

import ast
import functools
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from sm_launch.analysis.control_flow import surely_run
from sm_launch.analysis.program import Program, argument, last_name, read_bytes, text_of
from sm_launch.analysis.reachability import RANK_VARIABLES, Reachability, Site
from sm_launch.entry_points.shared.arguments import RANK_FLAGS, Value
from sm_launch.entry_points.worker.run_script import has_mp_fn

# These distribute, checkpoint and save only through names that we know. Any other library might.
_KNOWN_LIBRARIES = frozenset(
    """torch torchvision torchaudio torchtext torchmetrics transformers tokenizers datasets evaluate accelerate peft trl
    safetensors huggingface_hub timm einops numpy scipy pandas pyarrow sklearn joblib PIL cv2 albumentations matplotlib
    seaborn nltk tqdm rich loguru click typer fire yaml omegaconf hydra pydantic typing_extensions packaging psutil
    requests boto3 botocore tensorboard tensorboardX wandb sm_launch""".split()
)
# These may save a model in ways of their own, but join no group of torch's.
_UNGROUPED_LIBRARIES = frozenset(
    """xgboost lightgbm catboost tensorflow jax flax diffusers bitsandbytes sentencepiece sentence_transformers mlflow
    librosa soundfile polars optuna dotenv sagemaker spacy gensim keras stable_baselines3 gym gymnasium autogluon
    statsmodels prophet ultralytics vllm""".split()
)
_GROUP_LIBRARIES = frozenset(
    """lightning pytorch_lightning lightning_fabric deepspeed smdistributed torch_xla horovod composer ignite
    mmengine colossalai megatron nemo fairscale torchtune""".split()
)
_RUNS_OTHER_CODE = {"subprocess", "runpy", "importlib"}
# The patterns below are for dotted names, as they were imported.
_JOINS = re.compile(
    r"(?!tokenizers\.|sentencepiece\.).*\.(init_process_group|init_device_mesh|DistributedDataParallel|fully_shard"
    r"|FullyShardedDataParallel|init_rpc|\w*Trainer|\w*TrainingArguments|Accelerator|PartialState)"
)
_MAY_JOIN = re.compile(r"distrib|parallel|ddp|fsdp|rank|\bdist\b", re.IGNORECASE)
_SPAWNS = re.compile(
    r"torch\.multiprocessing\.(spawn\.)?(spawn|start_processes)|torch_xla\..*\.spawn|torch_xla\.launch"
    r"|accelerate\..*(notebook_launcher|launch_command)|torch\.distributed\..*(elastic_launch|run\.main|run\.run)"
    r"|ray\.init|ray\.train\..*Trainer|detectron2\.engine\.launch"
)
_WAITS_FOR_RANK = ("init_process_group", "init_distributed")
_WORKERS = ("Process", "Pool", "ProcessPoolExecutor")
_SPREADS = re.compile(r"torch\..*\.(DataParallel|data_parallel)|accelerate\..*dispatch_model")
_SPREADING_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
_SPREADING_SETTING = re.compile(rf"""(?m)^[^#\n]{{0,200}}device_map["']? *[:=] *["']?({"|".join(_SPREADING_MAPS)})\b""")
_SETTINGS = (".yaml", ".yml", ".json", ".toml")
_RUNS_COMMANDS = re.compile(r"subprocess\..*|os\.(system|popen|exec\w+|spawn\w+)")
# A launcher at the start of a command, followed by an option, a script or a value that is filled in.
_LAUNCHER = re.compile(
    r"(?:^|[;&|])[ \t]*(?:(?:\w+=\S*|exec|\S*python[\d.]*|\{\}|-u)[ \t]+)*(?:-m[ \t]+|\S*/)?"
    r"(torchrun|torch\.distributed\.(?:run|launch)|accelerate[ .](?:commands\.)?launch|deepspeed|mpirun|tune run)"
    r"\s+(?:[-$\\{]|\S+\.py\b)",
    re.MULTILINE,
)
_MESSAGES = ("print", "debug", "info", "warn", "warning", "error", "exit", "add_argument", "ArgumentParser")
_LONGEST_COMMAND = 4000


@dataclass(frozen=True)
class Processes:
    """The defaults are the built-in trainer's."""

    # Whether it joins a process group, or code that could not be read may.
    joins: bool = True
    reads_rank: bool = False
    # What it does and where, such as 'mp.spawn in train.py, line 9'.
    spawns: str | None = None
    spreads: str | None = None
    # It names its own rank or GPU, so that all of a host's workers would take the same one.
    pins: str | None = None
    # It has a device_map whose value cannot be told.
    may_spread: bool = False
    # It fails without RANK and its kin.
    needs_rank: bool = False
    # It reads which host it is on, so several hosts need not do the same work.
    knows_hosts: bool = False
    has_mp_fn: bool = False


def read_processes(program: Program, options: Mapping[str, Value]) -> Processes:
    script = _Script(program, options)
    spawns = script.first(script.spawning())
    maps = list(script.device_maps())
    may_spread = any(not isinstance(value, ast.Constant | ast.Dict) for each in maps for value in script.values(each))
    places_by_rank = script.places_by_rank(maps)
    return Processes(
        joins=script.joins(),
        reads_rank=script.reads_rank,
        spawns=spawns,
        spreads=None if places_by_rank else script.first(script.spreading(maps, may_spread)),
        pins=script.own_rank() or (None if places_by_rank else script.first(script.pinning(maps))),
        may_spread=may_spread,
        needs_rank=script.needs_rank(),
        knows_hosts=bool(program.texts & {"SM_HOSTS", "SM_CURRENT_HOST"}),
        has_mp_fn=has_mp_fn(program.trees[program.script]),
    )


def unread_code(program: Program) -> set[str]:
    """The libraries and functions through which code that was not read may do the work."""
    unknown = program.imported - _own_modules(program) - _KNOWN_LIBRARIES - (sys.stdlib_module_names - _RUNS_OTHER_CODE)
    return {*unknown, *(program.names & {"exec", "__import__", "system", "execv", "execvp", "instantiate"})}


class _Script:
    def __init__(self, program: Program, options: Mapping[str, Value]) -> None:
        self._program, self._options = program, options
        self._reach = Reachability(program, options)
        self.values = self._reach.values
        self._sites = list(self._reach.sites())
        self._own = _own_modules(program)
        self._imports = dict(_imports(program, self._own))
        self._names = {self._dotted(site.node) for site in self._sites}
        # A module that only leads to a longer name does not count as used.
        used = self._names - {name.rpartition(".")[0] for name in self._names}
        self._uses_group_library = any(map(_is_of_group_library, used))
        self._texts = [text for site in self._sites if (text := text_of(site.node))]
        self._ranks_written = {name for site in self._sites for name in _variables_set(site.node)} & RANK_VARIABLES
        self._ranks_read = RANK_VARIABLES.intersection(self._texts) - self._ranks_written
        self._has_rank_flag = not RANK_FLAGS.isdisjoint(self._texts)
        self.reads_rank = bool(self._ranks_read) or self._has_rank_flag

    def joins(self) -> bool:
        program = self._program
        if not program.is_whole or self._uses_group_library or any(map(_JOINS.fullmatch, self._names)):
            return True
        if any(isinstance(site.node, ast.keyword) and site.node.arg == "tp_plan" for site in self._sites):
            return True
        unread = unread_code(program) - _UNGROUPED_LIBRARIES
        if not self._may_run_python():
            unread -= {"subprocess", "system"}
        has_checkpoints = any(name.startswith("sm_launch.") and name.endswith("Checkpoints") for name in self._names)
        if any(isinstance(site.node, ast.Call) and last_name(site.node) == "backward" for site in self._sites):
            # The loop is the script's own, so another library would have to be asked to average its gradients.
            asked = [name for name in self._names if name.partition(".")[0] in unread]
            return any(map(_MAY_JOIN.search, asked)) or bool(unread and (has_checkpoints or self.reads_rank))
        # The training is somewhere that was not reached, so anything that the program imports or holds may be used.
        held = {*map(self._dotted, program.nodes()), *self._imports.values()}
        return bool(unread or has_checkpoints or "trl" in program.imported or any(map(_JOINS.fullmatch, held)))

    def needs_rank(self) -> bool:
        if self._ranks_written:
            return False
        for _, node in surely_run(self._program):
            if isinstance(node, ast.Subscript) and text_of(node.slice) in RANK_VARIABLES:
                return True
            if isinstance(node, ast.Call) and last_name(node) in _WAITS_FOR_RANK and not _has_rank(node):
                return True
        return False

    def _may_run_python(self) -> bool:
        """Many scripts run commands only to install or unpack something."""
        words = {word for text in self._texts for word in text.split()}
        has_python = "sys.executable" in self._names or any(word.startswith("python") for word in words)
        return any(word.endswith((".py", ".sh")) for word in words) or (has_python and "pip" not in words)

    def first(self, found: Iterator[tuple[Site, str]]) -> str | None:
        """A script that reads its rank is taken to do something else in a group, unless it surely does this."""
        for site, what in found:
            if not site.by_rank and (site.is_sure or not self.reads_rank):
                return self._at(site, what)
        return None

    def _at(self, site: Site, what: str) -> str:
        line = getattr(site.node, "lineno", None)
        return f"{what} in {self._program.place(site.path, line)}" if line else what

    @functools.cached_property
    def _joins_with_own_rank(self) -> list[Site]:
        """A script that is started once a GPU leaves the rank to the environment, or takes it from there."""
        if self._has_rank_flag or self._ranks_read & {"RANK", "LOCAL_RANK"}:
            return []
        return [
            site
            for site in self._sites
            if isinstance(site.node, ast.Call)
            and last_name(site.node) == "init_process_group"
            and ("RANK" in self._ranks_written or (_has_rank(site.node) and not self._leaves_rank(site, site.node)))
        ]

    def _leaves_rank(self, site: Site, call: ast.Call) -> bool:
        """With a rank of -1 and its default method, torch reads the rank from the environment."""
        given = {each.arg: self.values(site.at(each.value)) for each in call.keywords}
        methods = map(text_of, given["init_method"]) if "init_method" in given else ["env://"]
        return "env://" in methods and any(isinstance(value, ast.UnaryOp) for value in given.get("rank", []))

    def own_rank(self) -> str | None:
        # The rank may have come from TrainingArguments, from MPI's variables or from another library.
        may_be_told = any(text.endswith("_RANK") and text not in self._ranks_written for text in self._texts)
        may_be_told |= any(getattr(site.node, "attr", "") == "local_rank" for site in self._sites)
        if may_be_told or self._uses_group_library or not self._joins_with_own_rank:
            return None
        return self._at(self._joins_with_own_rank[0], "init_process_group")

    def pinning(self, maps: list[Site]) -> Iterator[tuple[Site, str]]:
        for site in maps:
            if site.is_sure and all(map(_is_one_gpu, self.values(site))):
                yield site, "device_map"
        for site in self._sites:
            match site.node:
                case ast.Assign([ast.Subscript(slice=ast.Constant("CUDA_VISIBLE_DEVICES"))], ast.Constant(str(gpus))):
                    if site.is_sure and gpus.isdigit():
                        yield site, "CUDA_VISIBLE_DEVICES"
                case ast.Call(function, keywords=keywords) if site.is_sure and "lightning" in self._dotted(function):
                    for each in keywords:
                        values = [getattr(value, "value", None) for value in self.values(site.at(each.value))]
                        if each.arg in ("devices", "gpus") and values == [1]:
                            yield site, f"{each.arg}=1"

    def spawning(self) -> Iterator[tuple[Site, str]]:
        for site in self._sites:
            if isinstance(node := site.node, ast.Call):
                name = self._dotted(node.func)
                if _SPAWNS.fullmatch(name) or (last_name(node) in _WORKERS and self._joins_with_own_rank):
                    yield site, name or last_name(node)
            elif isinstance(node, ast.keyword) and node.arg == "strategy":
                for value in map(text_of, self.values(site.at(node.value))):
                    if value and value.startswith(("ddp_spawn", "ddp_fork", "ddp_notebook")):
                        yield site, f'strategy="{value}"'
        if any(map(_RUNS_COMMANDS.fullmatch, self._names)):
            yield from self._launchers()

    def spreading(self, maps: list[Site], may_spread: bool) -> Iterator[tuple[Site, str]]:
        for site in maps:
            values = self.values(site)
            for value in filter(_is_spreading, values):
                what = f'device_map="{text_of(value)}"' if text_of(value) else "device_map"
                yield site._replace(is_sure=site.is_sure and len(values) == 1), what
        for site in self._sites:
            node = site.node
            if isinstance(node, ast.Name | ast.Attribute) and _SPREADS.fullmatch(self._dotted(node)):
                if node not in self._type_tests:
                    yield site, self._dotted(node).rpartition(".")[2]
            elif isinstance(node, ast.Attribute) and node.attr == "parallelize":
                yield site, "parallelize"
        elsewhere = self._sites[0]._replace(node=ast.expr(), is_sure=False)
        for key, given in self._options.items():
            if key.replace("-", "_").endswith("device_map") and given in _SPREADING_MAPS:
                yield elsewhere, f"the option {key}={given}"
        if may_spread:
            texts = [*self._options.values(), *self._texts]
            for name in dict.fromkeys(text for text in texts if isinstance(text, str) and text.endswith(_SETTINGS)):
                if found := _SPREADING_SETTING.search(self._text_of_file(name)):
                    yield elsewhere, f'device_map="{found[1]}" in {name}'

    def device_maps(self) -> Iterator[Site]:
        """Each value that is passed, or stored in a mapping, under that name."""
        for site in self._sites:
            match site.node:
                case ast.keyword("device_map", value):
                    yield site.at(value)
                case ast.Dict(keys, values):
                    yield from (site.at(v) for k, v in zip(keys, values, strict=True) if text_of(k) == "device_map")
                case ast.Assign([ast.Subscript(slice=ast.Constant("device_map"))], value):
                    yield site.at(value)
                case ast.Call(ast.Attribute(attr="setdefault"), [ast.Constant("device_map"), value]):
                    yield site.at(value)

    def places_by_rank(self, maps: list[Site]) -> bool:
        """Whether the script has another device_map for when it is one of several workers."""
        if any(map(self._reach.depends_on_rank, maps)):
            return True
        names = {last_name(site.node) for site in maps if isinstance(site.node, ast.Name | ast.Attribute)}
        changes = [
            site.at(site.node.value)
            for site in self._sites
            if isinstance(site.node, ast.Assign) and last_name(site.node.targets[0]) in names
        ]
        return any(site.by_rank and not any(map(_is_spreading, self.values(site))) for site in [*maps, *changes])

    @functools.cached_property
    def _type_tests(self) -> set[ast.AST]:
        """Code that unwraps a model names DataParallel without using it."""
        tests = [node for node in self._program.nodes() if isinstance(node, ast.Compare)]
        notes = [note for node in self._program.nodes() if (note := getattr(node, "annotation", None))]
        return {inner for node in [*tests, *self._program.calls("isinstance"), *notes] for inner in ast.walk(node)}

    def _launchers(self) -> Iterator[tuple[Site, str]]:
        in_messages: set[ast.AST] = set()
        for site in self._sites:
            node = site.node
            is_remark = isinstance(node, ast.Expr) and text_of(node.value)
            if is_remark or isinstance(node, ast.Raise | ast.Assert) or last_name(node) in _MESSAGES:
                in_messages.update(ast.walk(node))
            elif node not in in_messages and (command := _as_command(node)[:_LONGEST_COMMAND]):
                for text in [command, *map(self._text_of_file, re.findall(r"[\w./-]+\.sh\b", command))]:
                    if found := _LAUNCHER.search(text):
                        yield site, found[1]

    def _text_of_file(self, name: str) -> str:
        """Empty unless the source folder has that file."""
        for folder in (self._program.root, self._program.script.parent):
            content = read_bytes(folder / name.removeprefix("/opt/ml/code").lstrip("/"))
            if content is not None:
                return content.decode(errors="replace")
        return ""

    def _dotted(self, node: ast.AST) -> str:
        """The full name of what a name or an attribute stands for, if that comes from a library."""
        parts: list[str] = []
        while isinstance(node, ast.Attribute):
            parts.insert(0, node.attr)
            node = node.value
        if not isinstance(node, ast.Name):
            return ""
        parts = [node.id, *parts]
        while parts[1:] and parts[0] in self._own and parts[0] not in self._imports:
            del parts[0]
        if parts[0] in self._imports:
            return ".".join([self._imports[parts[0]], *parts[1:]])
        # The name may have come from `import *`.
        return ".".join([self._imports["*"].removesuffix(".*"), *parts]) if "*" in self._imports else ""


def _own_modules(program: Program) -> set[str]:
    files = [path.relative_to(program.root) for path in program.trees]
    return {part.removesuffix(".py") for path in files for part in path.parts}


def _imports(program: Program, own: set[str]) -> Iterator[tuple[str, str]]:
    """The names that any module takes from libraries, since modules also take them from each other."""
    for node in program.nodes():
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                if top not in own:
                    yield (alias.asname, alias.name) if alias.asname else (top, top)
        elif isinstance(node, ast.ImportFrom) and not node.level and str(node.module).partition(".")[0] not in own:
            yield from ((alias.asname or alias.name, f"{node.module}.{alias.name}") for alias in node.names)


def _variables_set(node: ast.AST) -> list[str | None]:
    """A script that sets a rank's variable, other than as a fallback, has not been given one."""
    match node:
        case ast.Assign([ast.Subscript(slice=key)], value) if not any(map(text_of, ast.walk(value))):
            return [text_of(key)]
        case ast.Call(ast.Attribute(attr="update"), arguments, keywords):
            keys = [key for each in arguments if isinstance(each, ast.Dict) for key in each.keys]
            return [*map(text_of, keys), *(each.arg for each in keywords)]
    return []


def _is_of_group_library(name: str) -> bool:
    """Plain loops often borrow Lightning's seeding, and nothing else of it."""
    return name.partition(".")[0] in _GROUP_LIBRARIES and not name.endswith(".seed_everything")


def _has_rank(call: ast.Call) -> bool:
    return argument(call, "rank", 4) is not None


def _is_spreading(value: ast.AST) -> bool:
    if isinstance(value, ast.Dict):
        return len({each.value for each in value.values if isinstance(each, ast.Constant)} - {"cpu", "disk"}) > 1
    return text_of(value) in _SPREADING_MAPS or last_name(value) == "infer_auto_device_map"


def _is_one_gpu(device_map: ast.AST) -> bool:
    device = device_map.values[0] if isinstance(device_map, ast.Dict) and len(device_map.values) == 1 else device_map
    return isinstance(device, ast.Constant) and bool(re.fullmatch(r"(cuda:)?\d+", str(device.value)))


def _as_command(node: ast.AST) -> str:
    """A text or a list of words, with {} for what is filled in. More words may be added to a list."""
    if isinstance(node, ast.JoinedStr):
        return "".join(text_of(part) or "{}" for part in node.values)
    if isinstance(node, ast.List | ast.Tuple) and node.elts:
        words = [_as_command(word) or "{}" for word in node.elts]
        # The list ["deepspeed"] more likely names a package to install than a command.
        return " ".join(words if words == ["deepspeed"] else [*words, "{}"])
    text = text_of(node) or ""
    return f"{text}{{}}" if text.endswith(" ") else text
