"""One round of the GPU broker: from the queue's tickets to leases, open cards and verdicts."""

import math
from typing import TYPE_CHECKING

from clusterctl.runner.gpus.allocation import CardId, Shares
from clusterctl.runner.gpus.ledger import UNDECLARED, Ledger, each
from clusterctl.runner.gpus.trespass import Patrol
from clusterctl.runner.queue.fitting import waits_for
from clusterctl.runner.queue.tickets import FORMAT, BrokerReport, TicketRecord, Verdict, refusal

if TYPE_CHECKING:
    from clusterctl.runner.gpus.pool import Pool

# Between tries to withhold a card that is in use, with and without a sign that it is free. Each try hides
# the node's idle cards from Ray for a moment.
SWEEP_SECONDS = (2, 30)
PATIENCE_SECONDS = 8  # for all nodes to answer, before a job is decided without some
SURVEY_AGE = 45  # seconds for which the driver's report on a card holds
SETTLE_SECONDS = 30  # for the last process to leave a failed card, so that the next job cannot be put on it
# A process with no lease gets a card once it has waited this long; and only that long, if jobs wait too.
DEMAND_SECONDS = (3, 30)
KILL_SECONDS = 15  # for a runner to end the processes of a job that must stop, or has ended


class Broker:
    def __init__(self, pool: "Pool", earlier: dict[str, Verdict], now: float) -> None:
        """`earlier` are the verdicts of a broker that has died."""
        self._pool = pool
        self._ledger = Ledger()
        self.verdicts = {key: verdict for key, verdict in earlier.items() if verdict["cards"]}
        for key, verdict in self.verdicts.items():
            shares = {(node, card): share for node, card, share in verdict["cards"]}
            self._ledger.grant(key, shares, now, verdict.get("seats"))
        self._connected: set[str] = set()  # the submissions that use Ray
        self._patrol = Patrol()
        self._lost: dict[str, str] = {}  # why a job has lost its lease, by its key
        self._unwelcome: dict[str, float] = {}  # since when each submission should have no process
        self._seen: dict[str, float] = {}  # when each key was first asked for
        self._swept: tuple[float, set[CardId], object] = -math.inf, set(), None
        self._no_demand_at = self._settled_at = now

    def step(self, tickets: list[TicketRecord], now: float) -> None:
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
        age = self._survey_age(waiting, now)
        pool.lease(ledger.owned, ledger.claimed, ledger.claimed_since, age, [*ending.values()], kill)
        self._confirm(asking, now)
        pool.open(self._to_open(direct, ending))
        self._find_lost(asking)
        self._patrol.look(pool.nodes, self._shares(), self._uses_ray, now)
        self._decide(tickets, now)
        self._serve_demand(now)

    def report(self) -> BrokerReport:
        nodes = self._pool.nodes
        return BrokerReport(
            format=FORMAT,
            verdicts=dict(self.verdicts),
            total=[node.total for node in nodes],
            stops=self._lost | self._patrol.guilty,
            guarded=[node.id for node in nodes if not node.exposed],
            exclusive=[node.id for node in nodes if any(card.exclusive for card in node.cards)],
            models={node.id: {card.id: card.model for card in node.cards if card.model} for node in nodes},
        )

    def _release(self, asking: dict[str, TicketRecord], waiting: list[str], now: float) -> dict[str, str]:
        """Revokes the grants of jobs that are gone. Returns, by key, the submissions that have yet to go."""
        ledger = self._ledger
        ending = {}
        for key in ledger.grants.keys() - asking.keys() - {UNDECLARED}:
            submission = self.verdicts[key].get("submission") if key in self.verdicts else None
            if submission and self._may_live(submission, ledger.grants[key]):
                ending[key] = submission
                continue
            if waiting:  # or another cluster's younger job would get in before this one is decided
                ledger.claim(ledger.claimed | ledger.grants[key].keys(), asking[waiting[0]])
            ledger.revoke(key, now)
        self.verdicts = {key: one for key, one in self.verdicts.items() if key in asking or key in ending}
        return ending

    def _may_live(self, submission: str, shares: Shares) -> bool:
        """Returns False once each node of these cards has said that the job has no process there."""
        homes = {node for node, _ in shares}
        return any(node.alive.get(submission, True) for node in self._pool.nodes if node.id in homes)

    def _overdue(self, asking: dict[str, TicketRecord], ending: dict[str, str], now: float) -> list[str]:
        """Returns the submissions whose processes their runners have failed to end."""
        running = {key: one["gpus"]["submission"] for key, one in asking.items() if one["admitted"]}
        unwelcome = {*ending.values()} - {*running.values()}
        unwelcome |= {running[key] for key in running.keys() & self._lost} | self._patrol.guilty.keys()
        self._unwelcome = {job: self._unwelcome.get(job, now) for job in unwelcome}
        return [job for job, since in self._unwelcome.items() if now - since > KILL_SECONDS]

    def _find_lost(self, asking: dict[str, TicketRecord]) -> None:
        """A lease whose keepers were both killed is taken again, unless another cluster was quicker."""
        grants = self._ledger.grants
        self._lost = {key: cause for key, cause in self._lost.items() if key in asking}
        for key in asking.keys() - grants.keys():
            if asking[key]["admitted"]:
                self._lost[key] = "it lost its lease on its GPUs before it could start"
        for at, card, node in each(self._pool.nodes):
            taken = card.holder not in ("", self._pool.name)
            for key in (key for key in asking if taken and at in grants.get(key, ())):
                self._lost[key] = f"it lost its lease on {node.name}'s GPU {card.id}, which {card.holder} has"

    def _shares(self) -> dict[str, Shares]:
        """Returns the cards of each submission."""
        found: dict[str, Shares] = {}
        for key, verdict in self.verdicts.items():
            if "submission" in verdict:
                found.setdefault(verdict["submission"], {}).update(self._ledger.grants.get(key, {}))
        return found

    def _uses_ray(self, submission: str) -> bool:
        if submission not in self._connected and self._pool.has_driver(submission):
            self._connected.add(submission)
        return submission in self._connected

    def _direct(self, asking: dict[str, TicketRecord]) -> set[str]:
        """Returns the keys of commands that use the head's cards without Ray, which sees them as idle."""
        requests = {key: asking[key]["gpus"] for key in self._ledger.grants if key in asking}
        return {
            key for key, one in requests.items() if one["on_head"] and not self._uses_ray(one["submission"])
        }

    def _to_open(self, direct: set[str], ending: dict[str, str]) -> set[CardId]:
        """Seated cards and a command's on the head stay withheld, or Ray could give them to another job."""
        grants = self._ledger.grants
        heads = {node.id for node in self._pool.nodes if node.head}
        keys = grants.keys() - ending.keys()
        cards = {at for key in keys for at in grants[key] if key not in direct or at[0] not in heads}
        return cards - self._ledger.seated

    def _withhold(self, direct: set[str], ending: dict[str, str], now: float) -> None:
        pool = self._pool
        wanted = self._to_open(direct, ending)
        unwanted = {at for at, card, _ in each(pool.nodes) if card.open and at not in wanted}
        names = {node for node, _ in unwanted} | {node.id for node in pool.nodes if node.exposed}
        lingering = self._ledger.lingering(pool.nodes, now)
        (last, before, seen) = self._swept
        idle = {node.id: node.free.get("GPU", 0) for node in pool.nodes}
        surplus = any(count > sum(at[0] == node for at in wanted) for node, count in idle.items())
        wait = SWEEP_SECONDS[0] if surplus or (idle, lingering) != seen else SWEEP_SECONDS[1]
        exposed = any(node.exposed and idle[node.id] >= 1 for node in pool.nodes)
        if unwanted <= before and now - last < wait and not exposed:
            return
        self._swept = now, unwanted, (idle, lingering)
        if lingering:
            pool.withhold_idle({node.id for node in pool.nodes})
            self._ledger.swap(pool.nodes, direct | ending.keys(), now)
        else:
            pool.withhold_idle(names)

    def _confirm(self, asking: dict[str, TicketRecord], now: float) -> None:
        """A new grant holds if all of its leases were had. Another cluster may have been quicker."""
        nodes = self._pool.nodes
        leased = {at for at, card, node in each(nodes) if card.leased and not node.silent}
        heads = {node.id for node in nodes if node.head}
        confirmed = {key for key, verdict in self.verdicts.items() if verdict["cards"]}
        for key, shares in list(self._ledger.grants.items()):
            if key in asking and (key in confirmed or shares.keys() <= leased):
                cards = [(*at, share) for at, share in shares.items()]
                on_head = [card for node, card in shares if node in heads]
                self.verdicts[key] = Verdict(obstacle=None, passable=False, cards=cards, head_cards=on_head)
                self.verdicts[key]["submission"] = asking[key]["gpus"]["submission"]
                if key in self._ledger.seats:
                    self.verdicts[key]["seats"] = self._ledger.seats[key]
            elif key in asking:
                self._ledger.revoke(key, now)

    def _decide(self, tickets: list[TicketRecord], now: float) -> None:
        """Goes down the queue as far as the first job that may not be passed."""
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
            verdict = refusal(waits_for(ticket["bundles"], hazard)) if hazard else None
            verdict = verdict or ledger.decide(ticket, running, nodes, self._pool.name, now)
            if verdict:
                self.verdicts[ticket["key"]] = verdict
            if not verdict or not verdict["passable"]:
                return

    def _hazard(self, now: float) -> str | None:
        """Says why no job can start: Ray could put it on a card that it must not have."""
        nodes = self._pool.nodes
        owned = self._ledger.owned
        if not any(card.fault and card.open and at not in owned for at, card, _ in each(nodes)):
            self._settled_at = now
        elif now - self._settled_at < SETTLE_SECONDS:
            return "a process has yet to leave a failed card"
        for node in (node for node in nodes if node.exposed):
            taken = [card for card in node.cards if card.open and card.holder]
            if taken:
                return f"a client of Ray is on {node.name}'s GPU {taken[0].id}, which {taken[0].holder} has"
            return f"{node.name} has not said which of its cards are free"
        return None

    def _survey_age(self, waiting: list[str], now: float) -> float:
        """Returns how old the driver's report may be. A job is given cards by one that is younger than it."""
        times = [self._seen[key] for key in waiting] + [self._no_demand_at] * (now - self._no_demand_at > 1)
        return min(now - max(times) + 0.5, SURVEY_AGE) if times else math.inf

    def _is_changing(self) -> bool:
        """Returns whether a moment's patience may show more cards to be free."""
        nodes = self._pool.nodes
        owned = self._ledger.owned
        leaving = any(card.open and at not in owned for at, card, _ in each(nodes))
        return leaving or bool(self._unwelcome) or any(node.silent or node.exposed for node in nodes)

    def _serve_demand(self, now: float) -> None:
        """Leases a card for a Ray client that declared none, or a job that Ray cannot lay out on its own."""
        ledger = self._ledger
        least, most = DEMAND_SECONDS
        if not self._pool.lacks_cards():
            self._no_demand_at = now
        waited = now - self._no_demand_at
        rivals = ledger.claimed or any(card.claim for _, card, _ in each(self._pool.nodes))
        if waited < least or (rivals and waited > most):
            ledger.revoke(UNDECLARED, now)
        elif card := ledger.spare(self._pool.nodes, despite_claims=waited < most):
            ledger.grant(UNDECLARED, ledger.grants.get(UNDECLARED, {}) | {card: 1}, now)
