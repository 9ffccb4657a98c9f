"""One round of the GPU broker: it reads the queue's tickets, leases and opens GPUs, and gives verdicts."""

import math
from typing import TYPE_CHECKING

from clusterctl.runner.gpus.allocation import GpuId, Shares
from clusterctl.runner.gpus.ledger import UNDECLARED, Ledger, each_gpu
from clusterctl.runner.gpus.trespass import Patrol
from clusterctl.runner.queue.fitting import waits_for
from clusterctl.runner.queue.tickets import FORMAT, BrokerReport, TicketRecord, Verdict, refusal

if TYPE_CHECKING:
    from clusterctl.runner.gpus.pool import Pool

# The pauses between tries to withhold a GPU that is in use. Each try hides the node's idle GPUs from Ray
# for a moment.
QUICK_SWEEP_SECONDS = 2  # if there is a sign that the GPU has become free
SLOW_SWEEP_SECONDS = 30  # if there is none
PATIENCE_SECONDS = 8  # for all nodes to answer, before a job is decided without some of them
REPORT_SECONDS = 45  # how long the driver's report on a GPU stays valid
SETTLE_SECONDS = 30  # for the last process to leave a failed GPU, so that the next job cannot be put on it
MIN_DEMAND_SECONDS = 3  # a process with no lease gets a GPU once it has waited this long in Ray
MAX_DEMAND_SECONDS = 30  # if jobs wait too, such a process gets GPUs only until it has waited this long
KILL_SECONDS = 15  # for a runner to end the processes of a job that must stop, or has ended


class Broker:
    """Decides, round by round, which GPUs this cluster leases and which job gets them."""

    def __init__(self, pool: "Pool", earlier: dict[str, Verdict], now: float) -> None:
        """Starts from `earlier`, the verdicts that the previous broker had published when it died."""
        self._pool = pool
        self._ledger = Ledger()
        self.verdicts = {key: verdict for key, verdict in earlier.items() if verdict["cards"]}
        for key, verdict in self.verdicts.items():
            shares = {(node, gpu): share for node, gpu, share in verdict["cards"]}
            self._ledger.grant(key, shares, now, verdict.get("seats"))

        self._connected: set[str] = set()  # the submissions that use Ray
        self._patrol = Patrol()
        self._lost: dict[str, str] = {}  # why a job has lost its lease, by its key
        self._unwelcome: dict[str, float] = {}  # since when each submission should have no process
        self._seen: dict[str, float] = {}  # when each key was first asked for
        # The last try to withhold GPUs: its time, the GPUs, and the state of the nodes at that time.
        self._swept: tuple[float, set[GpuId], object] = (-math.inf, set(), None)
        self._no_demand_at = now  # when Ray last had no request that waited for a GPU
        self._settled_at = now  # when no failed GPU was last open without an owner

    def step(self, tickets: list[TicketRecord], now: float) -> None:
        """Runs one round for the live tickets: releases, withholds, leases and opens GPUs, then decides."""
        pool = self._pool
        ledger = self._ledger
        asking = {ticket["key"]: ticket for ticket in tickets if "key" in ticket}
        pool.refresh()
        self._seen = {key: self._seen.get(key, now) for key in asking}
        waiting = [key for key in asking if key not in ledger.grants]

        ending = self._release(asking, waiting, now)
        direct = self._direct(asking)
        self._withhold(direct, ending, now)

        kill = self._overdue(asking, ending, now)
        age = self._max_report_age(waiting, now)
        pool.lease(ledger.owned, ledger.claimed, ledger.claimed_since, age, [*ending.values()], kill)
        self._confirm(asking, now)
        pool.open(self._to_open(direct, ending))

        self._find_lost(asking)
        self._patrol.look(pool.nodes, self._shares(), self._uses_ray, now)
        self._decide(tickets, now)
        self._serve_demand(now)

    def report(self) -> BrokerReport:
        """Returns what the broker publishes for the runners, and for the broker that may replace it."""
        nodes = self._pool.nodes
        return BrokerReport(
            format=FORMAT,
            verdicts=dict(self.verdicts),
            total=[node.total for node in nodes],
            stops=self._lost | self._patrol.guilty,
            guarded=[node.id for node in nodes if not node.exposed],
            exclusive=[node.id for node in nodes if any(gpu.exclusive for gpu in node.gpus)],
            models={node.id: {gpu.id: gpu.model for gpu in node.gpus if gpu.model} for node in nodes},
        )

    def _release(self, asking: dict[str, TicketRecord], waiting: list[str], now: float) -> dict[str, str]:
        """Revokes the grants of jobs that have left the queue and have no process left.

        Returns, by key, the submissions that have left the queue but may still have processes.
        """
        ledger = self._ledger
        ending = {}
        for key in ledger.grants.keys() - asking.keys() - {UNDECLARED}:
            submission = self.verdicts[key].get("submission") if key in self.verdicts else None
            if submission and self._may_live(submission, ledger.grants[key]):
                ending[key] = submission
                continue
            if waiting:  # claim the GPUs, or another cluster's younger job would take them first
                ledger.claim(ledger.claimed | ledger.grants[key].keys(), asking[waiting[0]])
            ledger.revoke(key, now)

        self.verdicts = {
            key: verdict for key, verdict in self.verdicts.items() if key in asking or key in ending
        }
        return ending

    def _may_live(self, submission: str, shares: Shares) -> bool:
        """Returns False once every node of these GPUs has reported that the job has no process there."""
        homes = {node for node, _ in shares}
        return any(node.alive.get(submission, True) for node in self._pool.nodes if node.id in homes)

    def _overdue(self, asking: dict[str, TicketRecord], ending: dict[str, str], now: float) -> list[str]:
        """Returns the submissions whose processes must be killed, since their runners have not ended them."""
        running = {key: ticket["gpus"]["submission"] for key, ticket in asking.items() if ticket["admitted"]}
        unwelcome = {*ending.values()} - {*running.values()}
        unwelcome |= {running[key] for key in running.keys() & self._lost}
        unwelcome |= self._patrol.guilty.keys()
        self._unwelcome = {job: self._unwelcome.get(job, now) for job in unwelcome}
        return [job for job, since in self._unwelcome.items() if now - since > KILL_SECONDS]

    def _find_lost(self, asking: dict[str, TicketRecord]) -> None:
        """Records the jobs that have lost a lease, so that their runners stop them.

        If both keeper processes of a lease are killed, the lease is taken again. It is lost only if another
        cluster takes it first.
        """
        grants = self._ledger.grants
        self._lost = {key: cause for key, cause in self._lost.items() if key in asking}
        for key in asking.keys() - grants.keys():
            if asking[key]["admitted"]:
                self._lost[key] = "it lost its lease on its GPUs before it could start"
        for gpu_id, gpu, node in each_gpu(self._pool.nodes):
            if gpu.holder in ("", self._pool.name):
                continue
            cause = f"it lost its lease on {node.name}'s GPU {gpu.id}, which {gpu.holder} has"
            for key in asking:
                if gpu_id in grants.get(key, ()):
                    self._lost[key] = cause

    def _shares(self) -> dict[str, Shares]:
        """Returns the GPUs that are granted to each submission."""
        found: dict[str, Shares] = {}
        for key, verdict in self.verdicts.items():
            if "submission" in verdict:
                found.setdefault(verdict["submission"], {}).update(self._ledger.grants.get(key, {}))
        return found

    def _uses_ray(self, submission: str) -> bool:
        """Returns whether a process of the job has ever connected to Ray."""
        if submission not in self._connected and self._pool.has_driver(submission):
            self._connected.add(submission)
        return submission in self._connected

    def _direct(self, asking: dict[str, TicketRecord]) -> set[str]:
        """Returns the keys of commands that use the head's GPUs without Ray, so that they look idle."""
        requests = {key: asking[key]["gpus"] for key in self._ledger.grants if key in asking}
        return {
            key
            for key, request in requests.items()
            if request["on_head"] and not self._uses_ray(request["submission"])
        }

    def _to_open(self, direct: set[str], ending: dict[str, str]) -> set[GpuId]:
        """Returns the granted GPUs that Ray should be allowed to give out.

        The GPUs of a job with `[placement.on]`, and those of a command on the head that does not use Ray,
        stay withheld. Otherwise Ray could give them to another job.
        """
        grants = self._ledger.grants
        heads = {node.id for node in self._pool.nodes if node.head}

        gpus = set()
        for key in grants.keys() - ending.keys():
            for gpu_id in grants[key]:
                if key not in direct or gpu_id[0] not in heads:
                    gpus.add(gpu_id)
        return gpus - self._ledger.seated

    def _withhold(self, direct: set[str], ending: dict[str, str], now: float) -> None:
        """Withholds from Ray the open GPUs that no job needs, unless that was tried a moment ago."""
        pool = self._pool
        wanted = self._to_open(direct, ending)
        unwanted = {gpu_id for gpu_id, gpu, _ in each_gpu(pool.nodes) if gpu.open and gpu_id not in wanted}
        names = {node for node, _ in unwanted} | {node.id for node in pool.nodes if node.exposed}
        lingering = self._ledger.lingering(pool.nodes, now)

        last_sweep, unwanted_before, state_before = self._swept
        idle = {node.id: node.free.get("GPU", 0) for node in pool.nodes}
        surplus = any(count > sum(gpu_id[0] == node for gpu_id in wanted) for node, count in idle.items())
        may_be_free = surplus or (idle, lingering) != state_before
        pause = QUICK_SWEEP_SECONDS if may_be_free else SLOW_SWEEP_SECONDS
        exposed = any(node.exposed and idle[node.id] >= 1 for node in pool.nodes)
        if unwanted <= unwanted_before and now - last_sweep < pause and not exposed:
            return

        self._swept = now, unwanted, (idle, lingering)
        if lingering:
            pool.withhold_idle({node.id for node in pool.nodes})
            self._ledger.swap(pool.nodes, direct | ending.keys(), now)
        else:
            pool.withhold_idle(names)

    def _confirm(self, asking: dict[str, TicketRecord], now: float) -> None:
        """Turns each grant into a verdict once all of its leases are held.

        A new grant that lacks a lease is revoked, since another cluster may have taken the lease first.
        """
        nodes = self._pool.nodes
        leased = {gpu_id for gpu_id, gpu, node in each_gpu(nodes) if gpu.leased and not node.silent}
        heads = {node.id for node in nodes if node.head}
        confirmed = {key for key, verdict in self.verdicts.items() if verdict["cards"]}
        for key, shares in list(self._ledger.grants.items()):
            if key in asking and (key in confirmed or shares.keys() <= leased):
                gpus = [(*gpu_id, share) for gpu_id, share in shares.items()]
                on_head = [gpu for node, gpu in shares if node in heads]
                self.verdicts[key] = Verdict(obstacle=None, passable=False, cards=gpus, head_cards=on_head)
                self.verdicts[key]["submission"] = asking[key]["gpus"]["submission"]
                if key in self._ledger.seats:
                    self.verdicts[key]["seats"] = self._ledger.seats[key]
            elif key in asking:
                self._ledger.revoke(key, now)

    def _decide(self, tickets: list[TicketRecord], now: float) -> None:
        """Decides on the waiting jobs in queue order, up to the first job that may not be overtaken."""
        nodes = self._pool.nodes
        ledger = self._ledger
        running = [ticket for ticket in tickets if ticket["admitted"] or ticket.get("key") in ledger.grants]
        waiting = [ticket for ticket in tickets if "key" in ticket and ticket not in running]
        hazard = self._hazard(now)
        if waiting and now - self._seen[waiting[0]["key"]] < PATIENCE_SECONDS and self._is_changing():
            return

        ledger.claimed = set()
        ledger.kept = {}
        for ticket in waiting:
            verdict: Verdict | None
            if hazard:
                verdict = refusal(waits_for(ticket["bundles"], hazard))
            else:
                verdict = ledger.decide(ticket, running, nodes, self._pool.name, now)
            if verdict:
                self.verdicts[ticket["key"]] = verdict
            if not verdict or not verdict["passable"]:
                return

    def _hazard(self, now: float) -> str | None:
        """Returns a reason to start no job now, if Ray could give out a failed or unleased GPU."""
        nodes = self._pool.nodes
        owned = self._ledger.owned
        if not any(gpu.fault and gpu.open and gpu_id not in owned for gpu_id, gpu, _ in each_gpu(nodes)):
            self._settled_at = now
        elif now - self._settled_at < SETTLE_SECONDS:
            return "a process is still running on a failed GPU"

        for node in nodes:
            if not node.exposed:
                continue
            taken = [gpu for gpu in node.gpus if gpu.open and gpu.holder]
            if taken:
                return f"a client of Ray is on {node.name}'s GPU {taken[0].id}, which {taken[0].holder} has"
            return f"{node.name} has not yet reported which of its GPUs are free"
        return None

    def _max_report_age(self, waiting: list[str], now: float) -> float:
        """Returns how many seconds old the GPU driver's report may be in this round.

        A job is given GPUs only on the basis of a report that was made after the job asked.
        """
        asked_at = [self._seen[key] for key in waiting]
        if now - self._no_demand_at > 1:
            asked_at.append(self._no_demand_at)
        if not asked_at:
            return math.inf
        return min(now - max(asked_at) + 0.5, REPORT_SECONDS)

    def _is_changing(self) -> bool:
        """Returns True if a GPU is being released, or a node has not reported yet."""
        nodes = self._pool.nodes
        owned = self._ledger.owned
        leaving = any(gpu.open and gpu_id not in owned for gpu_id, gpu, _ in each_gpu(nodes))
        return leaving or bool(self._unwelcome) or any(node.silent or node.exposed for node in nodes)

    def _serve_demand(self, now: float) -> None:
        """Leases a spare GPU when a request waits in Ray for more GPUs than are open.

        The request comes from a Ray client that declared no GPU, or from a job that Ray cannot lay out on the
        GPUs which the job was granted.
        """
        ledger = self._ledger
        if not self._pool.lacks_gpus():
            self._no_demand_at = now

        waited = now - self._no_demand_at
        rivals = ledger.claimed or any(gpu.claim for _, gpu, _ in each_gpu(self._pool.nodes))
        if waited < MIN_DEMAND_SECONDS or (rivals and waited > MAX_DEMAND_SECONDS):
            ledger.revoke(UNDECLARED, now)
            return

        spare = ledger.spare(self._pool.nodes, despite_claims=waited < MAX_DEMAND_SECONDS)
        if spare:
            ledger.grant(UNDECLARED, ledger.grants.get(UNDECLARED, {}) | {spare: 1}, now)
