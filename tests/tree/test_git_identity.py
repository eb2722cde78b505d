"""git answers in a run's copy as it does at home. The real git is asked in both places."""

import os
import subprocess

import pytest
from lab import bash
from tree.helpers import Run, contents, write
from tree.test_snapshot import git, repository, send, take

from offsite.operations.inputs.git_identity import without_credentials
from offsite.operations.inputs.snapshot import take_snapshot
from offsite.shared.tree import snapshots as code

QUESTIONS = [
    # First those that would go wrong without the files' times, which `git status` repairs.
    "diff-index --name-only HEAD",
    "diff HEAD",
    "diff",
    "diff --cached --stat",
    "rev-parse HEAD",
    "rev-parse --short HEAD",
    "rev-parse --abbrev-ref HEAD",
    "rev-parse --show-prefix",
    "rev-parse --is-shallow-repository",
    "describe",
    "describe --tags --long --dirty --always",
    "describe --match v* --abbrev=0",
    "log -1 --format=fuller",
    "show -s --format=%H%ci",
    "rev-list --count HEAD",
    "status --porcelain",
    "ls-files",
    "remote get-url origin",
]


def answers(folder, questions=QUESTIONS):
    done = {q: subprocess.run(["git", *q.split()], cwd=folder, capture_output=True) for q in questions}
    return {question: (reply.returncode, reply.stdout) for question, reply in done.items()}


def commit(folder, files, count=1):
    write(folder, files)
    git(folder, "add", "-A")
    for _ in range(count):
        git(folder, "commit", "-qm", "more", "--allow-empty")


@pytest.fixture
def copy(tmp_path, channel):
    def read_layout(root, snapshot=None, **options):
        snapshot, store = snapshot or take(root, **options), tmp_path / "store"
        send(channel, snapshot, store)
        work = tmp_path / "host/work" / snapshot.nest
        code.lay_out(str(store), snapshot.id, str(work), str(store), print)
        return work

    return read_layout


@pytest.fixture
def home(tmp_path):
    root = repository(
        tmp_path / "home", {"train.py": "one\n", "old.py": "moved\n" * 50, "app/a.py": "a\n", "é.txt": ""}
    )
    (root / "link").symlink_to("train.py")
    git(root, "tag", "-am", "first release", "v1.4.0")
    git(root, "remote", "add", "origin", "git@example.invalid:lab/model.git")
    commit(root, {"train.py": "two\n"})
    git(root, "tag", "light")
    (root / "old.py").unlink()
    commit(root, {"new.py": "moved\n" * 49})
    return root


def edit(root):
    write(root, {"staged.py": "staged\n", "app/a.py": "b\n"})
    git(root, "add", "-A")
    write(root, {"train.py": "edited\n", "app/a.py": "c\n", "untracked.py": ""})
    (root / "new.py").unlink()


def conflict(root):
    git(root, "checkout", "-qb", "feature/x", "v1.4.0")
    commit(root, {"train.py": "other\n"})
    with pytest.raises(subprocess.CalledProcessError):
        git(root, "merge", "light")


def merge(root):
    git(root, "checkout", "-qb", "side", "v1.4.0")
    commit(root, {"side.py": ""}, count=40)
    git(root, "merge", "-qm", "merge", "-")


def elsewhere(*words):
    def make(root):
        git(root, *(word.format(root=root) for word in words), str(root.with_name("other")))
        return root.with_name("other")

    return make


def unborn(root):
    git(root, "checkout", "-q", "--orphan", "new")


def sha256(root):
    other = elsewhere("init", "--object-format=sha256")(root)
    commit(other, {"a": "1"})
    write(other, {"a": "2"})
    return other


def crlf(root):
    git(root, "config", "core.autocrlf", "true")
    git(root, "config", "core.abbrev", "11")
    (root / "train.py").unlink()
    git(root, "checkout", "train.py")


def tag_of_a_tag(root):
    git(root, "tag", "-am", "again", "v2", "v1.4.0")
    git(root, "tag", "-d", "v1.4.0")


CASES = {
    "tag of a tag": tag_of_a_tag,
    "clean": lambda root: None,
    "edited": edit,
    "conflict": conflict,
    "merge": merge,
    "detached": lambda root: git(root, "checkout", "-q", "light") and None,
    "shallow": elsewhere("clone", "--depth=2", "file://{root}"),
    "worktree": elsewhere("worktree", "add"),
    "unborn": unborn,
    "sha256": sha256,
    "crlf": crlf,
}


@pytest.mark.parametrize("case", CASES)
def test_git_answers_as_at_home(home, copy, case):
    root = CASES[case](home) or home
    work = copy(root)
    git(root, "status")
    assert answers(work) == answers(root)
    assert git(work, "rev-parse", "--show-toplevel").strip() == str(work)
    git(work, "verify-pack", *map(str, work.glob(".git/objects/pack/*.idx")))


def test_git_works_with_a_replaced_commit_and_a_file_that_is_yet_to_be_added(home, copy):
    git(home, "rm", "-q", "é.txt")  # the only empty file
    commit(home, {})
    git(home, "replace", "--graft", "HEAD")
    write(home, {"later.py": "1\n"})
    git(home, "add", "-N", "later.py")
    work = copy(home)
    assert git(work, "log", "-1") == git(home, "log", "-1") and "+1\n" in git(work, "diff")


def test_a_ref_is_a_clean_checkout_of_it(home, copy):
    git(home, "branch", "older", "light")
    git(home.parent, "clone", "-q", str(home), "by hand", "-b", "older")
    by_hand = home.with_name("by hand")
    git(by_hand, "remote", "set-url", "origin", "git@example.invalid:lab/model.git")
    edit(home)
    assert answers(copy(home, ref="older")) == answers(by_hand)
    git(by_hand, "checkout", "-q", "v1.4.0")
    assert answers(copy(home, ref="v1.4.0")) == answers(by_hand)


def test_a_submodule_has_its_own_commit(tmp_path, home, copy):
    library = repository(tmp_path / "library", {"lib.py": "1\n"})
    for name in ("vendor", "absent"):
        git(home, "submodule", "add", str(library), name)
    commit(home, {})
    git(home, "submodule", "deinit", "absent")
    for change in ({}, {"vendor/lib.py": "2\n"}):
        write(home, change)
        work = copy(home)
        git(home, "status")
        assert answers(work) == answers(home) and answers(work / "vendor") == answers(home / "vendor")


def test_a_project_in_a_subfolder_lies_in_that_subfolder(home, copy):
    write(home, {"app/a.py": "edited\n"})
    work = copy(home / "app")
    assert answers(work) == answers(home / "app")
    assert sorted(os.listdir(work.parent)) == [".git", "app"]


def test_files_that_are_not_sent_stay_at_home_and_still_count_as_changes(home, copy):
    secret, hidden = (
        "tracked secret",
        {".env": "tracked secret 1", "sets/a": "tracked secret 2", "notes": "tracked secret 3"},
    )
    commit(home, {**hidden, ".offsiteignore": "notes\n", "big": os.urandom(5 * 2**20)})
    work = copy(home, leave_out=["sets"])
    (work / "sets").symlink_to("/")
    assert git(work, "diff", "HEAD") == git(work, "status", "--porcelain") == ""

    write(home, {"sets/a": "tracked secret 4", "big": "small now"})
    (home / ".env").unlink()
    (home / "notes").unlink()
    work = copy(home, leave_out=["sets"])
    assert git(work, "describe", "--dirty") == git(home, "describe", "--dirty")
    assert "+.env\n+big\n+notes\n+sets/a\n" in git(work, "diff", "HEAD")
    objects = subprocess.check_output(["git", "cat-file", "--batch-all-objects", "--batch"], cwd=work)
    assert secret.encode() not in objects and b"one\n" not in objects


def test_git_sees_what_the_job_changes(home, copy):
    work = copy(home)
    assert git(work, "archive", "--format=tar", "-o", os.devnull, "HEAD") == ""  # setuptools-scm lists files so
    for folder in (home, work):
        write(folder, {"train.py": "six\n"})
    assert answers(work) == answers(home)


def test_no_credential_travels(tmp_path, home, copy):
    git(home, "remote", "set-url", "origin", "https://me:SECRET@example.invalid/lab/model.git")
    git(home, "remote", "add", "short", "lab:model")
    git(home, "remote", "set-url", "--push", "short", "https://SECRET@example.invalid/x")
    git(home, "config", "url.https://SECRET@example.invalid/.insteadOf", "lab:")
    git(home, "config", "http.extraheader", "Authorization: SECRET")
    git(home, "config", "credential.helper", "!echo password=SECRET")
    write(home, {".git/hooks/post-commit": "SECRET"})
    work = copy(home)
    assert git(work, "remote", "get-url", "origin") == "https://example.invalid/lab/model.git\n"
    assert git(work, "remote", "get-url", "short") == "https://example.invalid/model\n"
    assert not [
        path for top in (work, tmp_path / "store") for path, data in contents(top).items() if "SECRET" in str(data)
    ]


@pytest.mark.parametrize(
    ("address", "kept"),
    [
        ("https://me:p@ss/word@example.invalid/x", "https://example.invalid/x"),
        ("https://example.invalid/x.git?token=1", "https://example.invalid/x.git"),
        ("https://example.invalid/x.git?token=1@2", None),
        ("ssh://git:word@example.invalid:22/x", "ssh://git@example.invalid:22/x"),
        ("git:word@example.invalid:x", "git@example.invalid:x"),
        ("ext::tool --token 1", None),
        ("/srv/git/x@2.git", "/srv/git/x@2.git"),
    ],
)
def test_an_address_loses_its_credentials(address, kept):
    assert without_credentials(address) == kept


def test_history_is_sent_once_and_takes_few_files(tmp_path, home, channel, copy):
    branch = git(home, "symbolic-ref", "HEAD").strip()
    script = "".join(
        f"commit {branch}\ncommitter t <t@example.invalid> {n} +0000\ndata 400\n{os.urandom(200).hex()}\n"
        + (f"from {branch}^0\n" if not n else "")
        for n in range(1100)
    )
    subprocess.run(["git", "fast-import", "--quiet"], input=script.encode(), cwd=home, check=True)

    def stored():
        work = copy(home)
        git(home, "status")
        assert answers(work) == answers(home) and len(list(work.glob(".git/**/*"))) <= 25
        return sum(pack.stat().st_size for pack in tmp_path.glob("store/packs/*"))

    first = stored()
    assert first > 300_000 and stored() == first
    commit(home, {"train.py": "three\n"})
    assert stored() - first < 12_000


def test_a_path_outside_the_project_keeps_its_place(tmp_path, copy):
    write(tmp_path, {"src/group/app/train.py": "", "src/w.whl": "wheel", "src/group/other/x": ""})
    library = repository(tmp_path / "src/group/lib", {"lib.py": "1", ".gitignore": "*.bin", "a.bin": ""})
    root, beside = tmp_path / "src/group/app", ["../lib", "../../w.whl"]
    work = copy(root, take_snapshot(root, ref=None, limit=2**30, leave_out=[], extra={}, beside=lambda _: beside))
    sent = [path for path in contents(work.parent.parent) if ".git/" not in path]
    assert sorted(sent) == ["group/app/train.py", "group/lib/.gitignore", "group/lib/lib.py", "w.whl"]
    assert answers(work / "../lib") == answers(library)


def test_an_env_file_in_a_path_dependency_is_not_sent(client):
    client.write("pyproject.toml", "project = { name = 'lib', version = '1' }")
    client.write("keys.txt", "TOKEN=1")
    client.write("app/offsite.toml", "")
    client.write("app/requirements.txt", "-e ..")
    plan = client.run("run", "--dry-run", "--json", "--env-file", "../keys.txt", "true", cwd="app").check().json()
    assert plan["files"] == ["../pyproject.toml", "offsite.toml", "requirements.txt"]


def test_the_repository_is_no_result_but_the_jobs_commits_are_kept(tmp_path, home, channel):
    job = Run(tmp_path, channel, output=".", results=["*", ".git"])

    def start():
        snapshot = take(home)
        send(channel, snapshot, job.spec["store"])
        job.spec["snapshot"] = snapshot.id
        return job.start()

    write(start().work, {"train.py": "the job's"})
    commit(home, {})
    assert start().results() == ["train.py"] and not job.notices
    assert git(job.work, "rev-parse", "HEAD") == git(home, "rev-parse", "HEAD")

    commit(job.work, {})
    own = git(job.work, "rev-parse", "HEAD")
    assert git(start().work, "rev-parse", "HEAD") == own
    commit(home, {})
    assert git(start().work, "rev-parse", "HEAD") == git(home, "rev-parse", "HEAD")
    [aside] = job.work.glob("offsite-set-aside/*")
    assert git(aside, "rev-parse", "HEAD") == own


ASK = "git rev-parse --short HEAD; git describe --tags --dirty; git rev-parse --show-prefix; git status --porcelain"


def test_a_job_gets_its_commit_on_a_host_after_a_move_and_with_new_code(client, pool):
    client.write("app/offsite.toml", "")
    client.write(".gitignore", "offsite-results/")
    client.sh("git init -q && git add -A && git commit -qm first && git tag v1").check()
    command = bash(ASK, "echo $OFFSITE_COMMIT")

    def expected():
        return client.sh(ASK + "; git rev-parse HEAD", cwd="app").stdout

    first = expected()
    assert client.run("run", "--on", "gpu-1", "--name", "a", *command, cwd="app").check().stdout == first
    client.git("commit", "-qm", "second", "--allow-empty")
    assert client.run("resume", "a", "--on", "gpu-2", cwd="app").check().stdout == first
    assert client.run("run", "--on", "gpu-2", "--name", "a", *command, cwd="app").check().stdout == expected() != first
    assert not list(client.project.rglob("offsite-results/**/.git"))
    client.run("rm", "a", cwd="app").check()
    assert not list(pool[1].path("~/.offsite").glob("projects/*/work/*"))


def test_what_a_job_writes_at_the_top_of_the_repository_is_named(client):
    client.write("app/offsite.toml", "")
    client.sh("git init -q && git add -A && git commit -qm first").check()
    command = bash("cd $(git rev-parse --show-toplevel)", "mkdir out", "echo weights > out/model.pt")
    assert "../out/model.pt" in client.run("run", "--name", "a", *command, cwd="app").check().stderr
    pulled = client.run("pull", "a", "--json", cwd="app").check().json()
    assert list(pulled["links"]) == ["../out/model.pt"] and not pulled["complete"]


def test_a_repository_above_the_work_folder_does_not_answer(client):
    client.configure('[targets.here]\nkind = "local"\nroot = "~/dotfiles/offsite"')
    client.sh("git init -q ~/dotfiles && git -C ~/dotfiles commit -qm first --allow-empty").check()
    reply = client.run("run", "--on", "here", *bash("echo ${OFFSITE_COMMIT-none}; git rev-parse HEAD"))
    assert reply.status == 128 and reply.stdout.startswith("none\n")
