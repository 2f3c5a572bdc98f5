"""The job's streams and pipeline, which take short cuts, against plain simulations that take none."""

from itertools import accumulate

import numpy as np
import pytest

from forerun.models.priors.kernels.timeline import critical_path
from forerun.models.priors.training.pipeline import BACKWARD, FORWARD, StageTimes, run_pipeline
from forerun.models.priors.training.streams import Launches, Streams, TimedTransfer
from forerun.workloads.core.layout import Layout

SCENARIOS = 3


def random_launches(rng):
    count = rng.integers(1, 40)
    host_s = rng.exponential(rng.choice([0.2, 1, 5]), (count, SCENARIOS))
    return Launches(host_s, rng.exponential(1, (count, SCENARIOS)), rng.random(count) < rng.choice([0, 0.1, 0.5]))


def random_transfers(rng, launches):
    transfers = []
    for issued in sorted(rng.integers(0, len(launches.waits) + 1, rng.integers(1, 12)).tolist()):
        blocks = rng.random() < 0.25
        needed = issued if blocks else int(rng.integers(issued, len(launches.waits) + 1))
        time_s, stolen_s = rng.exponential(3, SCENARIOS), rng.exponential(0.2, SCENARIOS)
        transfers.append(TimedTransfer(issued, needed, time_s, stolen_s, blocks))
    return transfers


def streams_s(launches, transfers=()):
    streams = Streams.at_rest(SCENARIOS)
    streams.run(FORWARD, launches, transfers)
    return streams.lap()[0]


def launch_by_launch_s(launches, transfers, scenario):
    host_s = compute_s = link_s = 0.0
    started = []  # the launch that needs each transfer, and when it is done
    for place in range(len(launches.waits) + 1):
        compute_s = max([compute_s, *(done_s for needed, done_s in started if needed <= place)])
        for transfer in (each for each in transfers if each.issued == place):
            if transfer.blocks:
                compute_s += transfer.time_s[scenario]
            else:
                link_s = max(link_s, compute_s) + transfer.time_s[scenario]
                started.append((transfer.needed, link_s))
                compute_s += transfer.stolen_s[scenario]
        compute_s = max([compute_s, *(done_s for needed, done_s in started if needed <= place)])
        if place < len(launches.waits):
            host_s += launches.host_s[place, scenario]
            compute_s = max(compute_s, host_s) + launches.device_s[place, scenario]
            if launches.waits[place]:
                host_s = compute_s
    return compute_s


def test_with_no_transfers_the_streams_take_the_critical_path():
    rng = np.random.default_rng(0)
    for _ in range(200):
        launches = random_launches(rng)
        by_scenario = zip(launches.host_s.T, launches.device_s.T, strict=True)
        paths_s = [critical_path(host, device, launches.waits, True).total_s(device) for host, device in by_scenario]
        assert streams_s(launches) == pytest.approx(paths_s)


def test_with_transfers_the_streams_equal_a_simulation_of_each_launch():
    rng = np.random.default_rng(1)
    for _ in range(200):
        launches = random_launches(rng)
        transfers = random_transfers(rng, launches)
        simulated_s = [launch_by_launch_s(launches, transfers, scenario) for scenario in range(SCENARIOS)]
        assert streams_s(launches, transfers) == pytest.approx(simulated_s)


def equal_stages(count, forward_s, backward_s):
    times_s = (forward_s, backward_s, forward_s, backward_s, 0, 0)
    return [StageTimes._make(np.full(SCENARIOS, float(each)) for each in times_s)] * count


def uneven_stages(rng, count):
    spread, send_s = rng.choice([0.02, 0.1, 0.5]), rng.choice([0, 0.05, 0.5])
    stages = []
    for index in range(count):
        forward_s, backward_s = rng.uniform(1 - spread, 1 + spread, (2, SCENARIOS)) * [[1], [2]]
        reduction_s, optimizer_s = rng.uniform(0, 2, (2, SCENARIOS))
        receive_s = rng.uniform(0, send_s, SCENARIOS) * (index > 0)
        last_s = (1.1 * forward_s, backward_s + reduction_s)
        stages.append(StageTimes(forward_s, backward_s, *last_s, optimizer_s, receive_s))
    return stages


def every_pass_s(stages, passes):
    """Megatron's loop on each stage: warm up, alternate, and drain. A phase runs once its input has arrived."""
    queues = []
    for index in range(len(stages)):
        warm_up = min(passes, len(stages) - 1 - index)
        queue = [(FORWARD, number) for number in range(warm_up)]
        for number in range(passes - warm_up):
            queue += [(FORWARD, warm_up + number), (BACKWARD, number)]
        queues.append(queue + [(BACKWARD, number) for number in range(passes - warm_up, passes)])
    free_s = [0.0] * len(stages)
    arrived_s = {(0, FORWARD, number): 0.0 for number in range(passes)}
    arrived_s |= {(len(stages) - 1, BACKWARD, number): 0.0 for number in range(passes)}
    while any(queues):
        for index, (times, queue) in enumerate(zip(stages, queues, strict=True)):
            while queue and (index, *queue[0]) in arrived_s:
                phase, number = queue.pop(0)
                start_s = np.maximum(free_s[index], arrived_s[index, phase, number])
                if phase == BACKWARD:
                    free_s[index] = start_s + (times.last_backward_s if number == passes - 1 else times.backward_s)
                    arrived_s[index - 1, phase, number] = start_s + times.backward_s + times.receive_s
                else:
                    free_s[index] = start_s + (times.last_forward_s if number == passes - 1 else times.forward_s)
                    if index + 1 < len(stages):
                        arrived_s[index + 1, phase, number] = free_s[index] + stages[index + 1].receive_s
    return np.max(free_s, axis=0) + np.max([times.optimizer_s for times in stages], axis=0)


@pytest.mark.parametrize("count", [1, 2, 3, 8, 35])
def test_equal_stages_take_the_closed_form(count):
    for passes in (1, 2, count, count + 5, 100, 10**6):
        total_s = run_pipeline(equal_stages(count, 1, 2.5), passes).total_s
        assert total_s == pytest.approx([(passes + count - 1) * 3.5] * SCENARIOS)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 8, 16])
def test_uneven_stages_come_close_to_a_simulation_of_every_pass(count):
    rng = np.random.default_rng(count)
    for _ in range(12):
        stages, passes = uneven_stages(rng, count), int(rng.integers(1, 30 * count))
        tolerance = 1e-9 if passes <= 4 * count else 0.01  # only a long step is extrapolated
        assert run_pipeline(stages, passes).total_s == pytest.approx(every_pass_s(stages, passes), rel=tolerance)


@pytest.mark.parametrize("count", [1, 2, 5, 8])
def test_a_stage_holds_as_many_passes_as_the_layout_says(count):
    rng = np.random.default_rng(count)
    for passes in (1, 2, 3, count, 3 * count + 10):
        layout = Layout(devices=count, stages=count, passes=passes)
        slots = sorted(run_pipeline(uneven_stages(rng, count), passes).slots, key=lambda slot: slot.start_s)
        for stage in range(count):
            changes = ({FORWARD: 1, BACKWARD: -1}.get(slot.phase, 0) for slot in slots if slot.stage == stage)
            in_flight = list(accumulate(changes))
            assert (max(in_flight), in_flight[-1]) == (layout.passes_in_flight(stage), 0)
