"""The shell is read as bash reads it, and what cannot be known is said once and can be given."""

import subprocess
import tomllib
from pathlib import Path

import pytest

from clusterctl.control.convert import scripts
from clusterctl.control.convert.scripts import launch
from clusterctl.control.convert.scripts.shell import Shell
from clusterctl.errors import BadInput
from tests.control.convert.generated_scripts import Writer
from tests.control.engines.kit import inventory, run

SHOW = "exec 3>&1; show() { printf '%s\\0' show \"$@\" >&3; printf '\\1' >&3; }\n"
VERL = "python3 -m verl.trainer.main_ppo"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def agrees_with_bash(text):
    done = subprocess.run(
        ["bash", "-c", SHOW + text, "run.sh"],
        capture_output=True,
        text=True,
        env={"PATH": "/usr/bin:/bin"},
        stdin=subprocess.DEVNULL,
        timeout=20,
    )
    shell = Shell([])
    shell.read(text, "run.sh")
    ours = [command.words for command in shell.commands if command.words[0] == "show"]
    assert ours == [shown.split("\0")[:-1] for shown in done.stdout.split("\1")[:-1]], text
    assert ours and all("the result of show" in note.text for note in shell.notes)


def test_generated_scripts_give_the_words_that_bash_gives():
    for seed in range(60):
        agrees_with_bash(Writer(seed).script())


@pytest.mark.parametrize(
    "text",
    [
        "A=${A:-['x','y']} B=2; C=${C:-$(((B + 1) * 2))}; show $A $C \"${U:-'q'}\" ${U:-{a:1}}",
        "show $((-7 / 2)) $((-7 % 2)) $((1 << 4)) $((10#08)) $((1--2))",
        "show $((2 ** 63)) $((0 && 1 / 0)) $[1 + 2]",
        "A=B B=5; let C=B+1 'D = C * 2'; declare -i I=2*3; I+=1; show ${!A} $C $D $I $((A + 1))",
        "set -- --n 2 -v x; while [[ $# -gt 0 ]]; do "
        "case $1 in --n) N=$2; shift 2;; -*) shift;; *) break;; esac; done; show $N $1",
        'set -- -n 2 -v x; while getopts n:v o; do show $o "$OPTARG"; done; shift $((OPTIND - 1)); show $1',
        "case a in a) show 1;& b) show 2;;& (c | a) show 3;; *) show 4;; esac",
        "for a in 1 2; do for b in 1 2; do [ $b = 2 ] && continue 2; show $a$b; done; done",
        "i=0; until ((i >= 2)); do show $((i++)); done; for i in $(seq 2 2 6) {08..10}; do show $i; done",
        'while read -r a b; do show "$b"; done <<E\n1 x  y\n2 \\"z\\" $((1 + 1))\nE',
        'T=$(cat <<E\n{"a": "$((1 + 1))"}\nE\n); mapfile -t L < <(echo a; echo b); show "$T" "${L[@]}"',
        'f() { local IFS=,; echo "$*"; }; g()\n{\n  X=$(f "$@")\n}\ng a b; show $X',
        'A=(); B=(1); show "${A[@]+"${A[@]}"}" ${B[@]+"${B[@]}"} "${A[@]:-}" "${B[@]/#/k=}"',
        'show "$(expr 2 \\* 3)" $(seq -s, 0 3) $(echo a/b | sed s#/#_#g)',
        'show $(echo Ab | tr "[:upper:]" "[:lower:]")',
        'C="show a"; C+=" \'b c\'"; $C; eval "$C"; printf -v P %05.1f 2; show $P',
        'cd /tmp; (cd /); pushd /usr >/dev/null; show $PWD; popd >/dev/null; show "$(pwd)" ${PWD##*/} $0',
        'V=1.2; [[ $V =~ ^([0-9]+)\\.([[:digit:]])$ ]] && show ${BASH_REMATCH[2]}; [[ a = "*" ]] || show no',
        "if [[ a == b ||\n  c == c ]] && [[ 1 -eq 1 \\\n && x ]]; then show 1; fi; ! false && show 2",
        "f() { echo a >&2; echo b; echo c 2>/dev/null; echo d 1>&2; }; show $(f) `# why` \\\n x",
        'A="k=1 \\\n  j=\'2\'"; show $A; export B="$A" C; readonly D=(1 2); show "$B" ${D[1]} $"t"',
        "[[ a == @(a|b) ]] && show 1; declare -A M=([a]=1 ['b c']=2); k='b c'; show ${M[$k]} ${M[z]:-0}",
        'show "$(echo ")")" $(\n echo 2 # )\n)',
        'A=""; B=("" x ""); show "" $A "$A" a""b """" "${B[@]}" ${U:-""} "${U:-""}" "$A""c"',
        'A=(); B=1; show "${B:+""}" "${U-""""}" "${U:-"$@"}" "${U:-${A[@]}}" "${B:+"${A[@]}"}" ${B:+"$@"}',
        'A=; [[ $A == "" ]] && show 1; [[ "" != "a\\"" ]] && show 2; case "" in "") show 3;; esac',
        "A=a1; show ${A//[[:digit:]]/x} ${A#[!b]} ${A/[]a]/y} ${U:-''} $(((1) + (2))); ((N = (1))); show $N",
    ],
)
def test_it_gives_the_words_that_bash_gives(text):
    agrees_with_bash(text)


def read(text, *settings, name="run.sh", **files):
    for file, content in {name: text, **{f"{stem}.sh": more for stem, more in files.items()}}.items():
        Path(file).parent.mkdir(exist_ok=True)
        Path(file).write_text(content)
    return launch.read(Path(name), settings)


@pytest.mark.parametrize(
    ("start", "name"),
    [
        ("", "N"),
        ("N=$1", "1"),
        ("N=$(nvidia-smi -L | wc -l)", "N"),
        ("G=$(nproc); N=$((G * 1))", "G"),
        ("N=$(basename $MODEL)", "MODEL"),
        ('N=${N:-}; : "${N:?needed}"', "N"),
        ("read -p 'How many? ' N", "N"),
        ("if grep -q a /proc/cpuinfo; then N=1; else N=2; fi", "N"),
        ('D=$(hostname); case $D in a) N=1;; *) N=4;; esac; [ "$D" = a ] && N=2', "D"),
        ("#SBATCH --nodes=2-4\nN=$SLURM_NNODES", "SLURM_NNODES"),
    ],
)
def test_an_unknown_value_is_named_once_and_can_be_given(start, name):
    text = f"{start}\nLOG=$(date)\n{VERL} a.b=$N a.c=$N"
    (note,) = read(text).notes
    assert note.endswith(f"--set {name}=VALUE")
    script = read(text, f"{name}=4")
    assert (script.written, script.notes) == ({"a.b": 4, "a.c": 4}, [])


@pytest.mark.parametrize(
    "start",
    [
        'N=${N:-}; case "$N" in small) N=2;; *) N=8;; esac',
        "N=8; [ -f /data/x ] || { echo missing; exit 1; }; mkdir -p out && cd .",
        "die() { exit 1; }; if ! command -v ray; then die; else N=8; fi",
        "if false; then X=1; fi; N=8$X",
        "N=8; until ray status; do sleep 1; done; source ~/.bashrc; conda activate x",
        '#SBATCH -N 8\nif [ -z "$SLURM_JOB_ID" ]; then sbatch "$0"; exit; fi; N=$SLURM_JOB_NUM_NODES',
        "#SBATCH --gres=gpu:a100:8 # all\n:\n#SBATCH --gres=gpu:2\nN=$SLURM_GPUS_ON_NODE",
    ],
)
def test_what_does_not_change_the_launch_is_not_mentioned(start):
    script = read(f"{start}\n{VERL} a.b=$N || exit 1")
    assert (script.written, script.notes) == ({"a.b": 8}, [])


def test_set_gives_variables_and_options():
    text = f"A=1; B=${{B:-2}}; B=${{B}}0; {VERL} a.a=$A a.b=$B a.c=$(date)"
    script = read(text, "A=5", "B=6", "a.c=7")
    assert (script.written, script.notes, script.env) == ({"a.a": 5, "a.b": 60, "a.c": 7}, [], {})
    with pytest.raises(BadInput, match="no such variable; did you mean NODES"):
        read(f"{VERL} a.b=$NODES", "NODE=1")


def test_a_placeholder_is_pointed_out():
    assert "M=<model> is a placeholder" in read(f"M=<model>\n{VERL} a.b=$M a.c='<think>'").notes[0]


def test_a_script_that_exits_first_is_refused():
    with pytest.raises(BadInput, match=r"line 1: the script exits before .* --set MODEL=VALUE"):
        read(f'if [ -z "$MODEL" ]; then exit 1; fi\n{VERL}')


@pytest.mark.parametrize(
    "call",
    [
        "bash inner.sh 3",
        "./inner.sh 3 > log 2>&1 &",
        'srun --ntasks 1 bash -eo pipefail "$(dirname "$0")/inner.sh" 3',
        "nohup env K=1 sh -c 'exec bash inner.sh $0' 3",
        "sbatch inner.sh 3",
        "ray job submit --working-dir . -- bash inner.sh 3",
        "unset B; source inner.sh 3",
    ],
)
def test_a_script_that_is_called_gets_its_arguments_and_what_is_exported(call):
    script = read(f"export A=1; B=9\n{call}", inner=f"{VERL} a.a=$A a.b=${{B:-2}} a.c=$1")
    assert (script.written, script.notes) == ({"a.a": 1, "a.b": 2, "a.c": 3}, [])


def test_a_missing_or_endless_script_is_named():
    with pytest.raises(BadInput, match=r"gone\.sh, which it calls, is not on this machine"):
        read("bash gone.sh")
    assert "gone.sh cannot be read" in read(f". gone.sh; {VERL}").notes[0]
    with pytest.raises(BadInput, match="call each other"):
        read("bash run.sh")


@pytest.mark.parametrize(
    ("start", "path", "folder"),
    [
        ('D=$(cd "$(dirname "$0")" && pwd)', "./sub/grade.py", None),
        ('D=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")', "./sub/grade.py", None),
        ("D=${0%/*}", "sub/grade.py", None),
        ('cd "$(dirname "$0")"; D=.', "./grade.py", "sub"),
    ],
)
def test_a_file_beside_the_script_is_found(start, path, folder):
    Path("sub").mkdir()
    Path("sub/grade.py").touch()
    script = read(f"{start}\n{VERL} a.path=$D/grade.py", name="sub/run.sh")
    assert (script.written["a.path"], script.submit.get("working_dir")) == (path, folder)


def test_the_runtime_environment_is_read_from_the_current_folder():
    Path("env.yaml").write_text("env_vars: {A: '1'}")
    assert read("ray job submit --runtime-env=./env.yaml -- python t.py", name="sub/run.sh").env == {"A": "1"}


def test_the_verbs_take_variables(tmp_path):
    options = "actor_rollout_ref.model.path=org/m data.train_files=/d.parquet trainer.n_gpus_per_node=$GPUS"
    Path("job.sbatch").write_text(f"#SBATCH --nodes=2\nsrun {VERL} {options} trainer.nnodes=$SLURM_NNODES")
    assert scripts.is_script(Path("job.sbatch"))
    for verb in (["import"], ["plan", "--offline"]):
        done = run(tmp_path, *verb, "job.sbatch", code=2, inventory=inventory(8))
        assert done.stderr.count("--set GPUS=VALUE") == 1
    job = tomllib.loads(run(tmp_path, "import", "job.sbatch", "--set", "GPUS=4").stdout)
    assert job["placement"]["learners"] == 8
