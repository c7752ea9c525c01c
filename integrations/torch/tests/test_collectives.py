"""Every call, against what one process computes."""

import functools
import itertools
import sys
from fractions import Fraction

import pytest
import torch
import torch.distributed as dist
from ranks import run, same, strided, values
from ringway.torch import Error
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
ARITHMETIC = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
}
BITWISE = {ReduceOp.BAND: torch.bitwise_and, ReduceOp.BOR: torch.bitwise_or, ReduceOp.BXOR: torch.bitwise_xor}


def test_every_reduction_of_every_type():
    def body(rank):
        for dtype in [*FLOATS, *INTEGERS, torch.bool]:
            for op, combine in (ARITHMETIC if dtype in FLOATS else ARITHMETIC | BITWISE).items():
                tensor = values(rank, 1001, dtype=dtype)
                dist.all_reduce(tensor, op)
                expected = functools.reduce(combine, [values(one, 1001, dtype=dtype) for one in range(4)])
                same(tensor.view(torch.uint8), expected.view(torch.uint8))
        total = sum(values(one, 9) for one in range(4))
        for op, expected in [(ReduceOp.AVG, total / 4), (dist._make_nccl_premul_sum(0.125), total / 8)]:
            dist.all_reduce(tensor := values(rank, 9), op)
            same(tensor, expected)

    run(4, body)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("async_op", [False, True])
def test_every_collective_on_every_layout(size, async_op):
    def check(rank, form, dtype, count):
        def call(function, *args, **named):
            work = function(*args, **named, async_op=async_op)
            assert not async_op or work.wait()

        def mine(*shape):
            return form(values(rank, *shape, dtype=dtype))

        def blank(*shape):
            return form(torch.full(shape, 9, dtype=dtype))

        root = size - 1
        blocks = [values(one, count, dtype=dtype) for one in range(size)]
        tables = [values(one, size, count, dtype=dtype) for one in range(size)]

        call(dist.all_reduce, tensor := mine(count))
        same(tensor, sum(blocks))
        call(dist.reduce, tensor := mine(count), root)
        same(tensor, sum(blocks) if rank == root else blocks[rank])
        call(dist.broadcast, tensor := mine(count), root)
        same(tensor, blocks[root])
        call(dist.all_gather, outputs := [blank(count) for _ in blocks], mine(count))
        same(outputs, blocks)
        call(dist.all_gather_into_tensor, output := blank(size, count), mine(count))
        same(output, torch.stack(blocks))
        call(dist.reduce_scatter, output := blank(count), list(mine(size, count)))
        same(output, sum(tables)[rank])
        call(dist.reduce_scatter_tensor, output := blank(count), source := mine(size, count))
        same([output, source], [sum(tables)[rank], tables[rank]])
        call(dist.gather, mine(count), outputs := [blank(count) for _ in blocks] if rank == root else None, root)
        assert rank != root or same(outputs, blocks) is None
        call(dist.scatter, output := blank(count), list(mine(size, count)) if rank == root else None, root)
        same(output, tables[root][rank])
        call(dist.all_to_all_single, output := blank(size, count), mine(size, count))
        same(output, torch.stack([table[rank] for table in tables]))
        call(dist.all_to_all, outputs := [blank(count) for _ in blocks], list(mine(size, count)))
        same(outputs, [table[rank] for table in tables])
        call(dist.barrier)

    def body(rank):
        for form in (torch.clone, strided):
            for dtype, count in [(torch.float32, 0), (torch.int64, 5), (torch.complex64, 3), (torch.bfloat16, 300_000)]:
                check(rank, form, dtype, count)

    run(size, body)


def test_uneven_blocks():
    def body(rank):
        blocks = [values(one, one, 2) for one in range(3)]
        dist.all_gather(outputs := [torch.empty(one, 2) for one in range(3)], blocks[rank])
        same(outputs, blocks)
        dist.reduce_scatter(output := torch.empty(rank, 2), blocks)
        same(output, 3 * blocks[rank])
        # Only rank 0's blocks are even, and it gives no sizes.
        sent = [[1, 1, 1], [1, 0, 2], [1, 3, 1]]
        received = [row[rank] for row in sent]
        sizes = (received, sent[rank]) if rank else ()
        dist.all_to_all_single(output := torch.empty(sum(received), 2), values(rank, sum(sent[rank]), 2), *sizes)
        same(output, torch.cat([values(one, sum(sent[one]), 2).split(sent[one])[rank] for one in range(3)]))

    run(3, body)


def test_tensors_that_overlap():
    def body(rank):
        tables = [values(one, 3, 4) for one in range(3)]
        dist.all_gather_into_tensor(table := tables[rank].clone(), table[rank])
        same(table, torch.stack([tables[one][one] for one in range(3)]))
        dist.all_gather_into_tensor(table := tables[rank].clone(), table.view(-1)[2:6])
        same(table, torch.stack([one.view(-1)[2:6] for one in tables]))
        dist.reduce_scatter_tensor((table := tables[rank].clone())[rank], table)
        same(table[rank], sum(tables)[rank])
        dist.reduce_scatter_tensor((table := tables[rank].clone())[0], table)
        same(table[0], sum(tables)[rank])
        dist.all_to_all_single(table := tables[rank].clone(), table)
        same(table, torch.stack([one[rank] for one in tables]))
        dist.all_gather([output := torch.empty(4)] * 3, tables[rank][0])
        same(output, tables[2][0])

    run(3, body)


def test_unusual_tensors():
    def body(rank):
        parameter = torch.nn.Parameter(values(rank, 4, 3).t())
        dist.all_reduce(parameter)
        same(parameter.data, (values(0, 4, 3) + values(1, 4, 3)).t())
        with torch.inference_mode():
            inferred = strided(values(rank, 5))
        dist.broadcast(inferred, 0, async_op=True).get_future().wait()
        same(inferred, values(0, 5))
        conjugate = values(rank, 5, dtype=torch.complex64).conj()
        dist.group.WORLD.broadcast(conjugate, 0).wait()
        same(conjugate, values(0, 5, dtype=torch.complex64).conj())
        dist.all_reduce(negative := torch.tensor([rank * 1j + 1j]).conj().imag)
        assert negative.is_neg() and negative == -3
        dist.broadcast(narrow := values(rank, 5, dtype=torch.float8_e4m3fn), 1)
        same(narrow.float(), values(1, 5))
        dist.all_reduce(scalar := torch.tensor(rank + 1))
        assert scalar == 3
        dist.all_gather(outputs := [torch.empty(4), torch.empty(4)], torch.tensor(float(rank)).expand(4))
        same(outputs, [torch.zeros(4), torch.ones(4)])
        dist.all_reduce(lazy := functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD))
        same(lazy + 0, torch.full((2,), 4.0))

    run(2, body)


def test_contiguous_tensors_are_not_copied():
    def body(rank):
        whole, own = torch.ones(2, 1000), torch.ones(1000)
        with torch.profiler.profile() as profile:
            dist.all_reduce(whole)
            dist.all_gather_into_tensor(whole, own)
            dist.all_gather_into_tensor(whole, whole[rank])
            dist.all_gather(list(whole), whole[rank])
            dist.reduce_scatter_tensor(own, whole)
            dist.reduce_scatter_tensor(whole[rank], whole)
            dist.all_reduce(whole.t())
        return sum(event.name == "aten::copy_" for event in profile.events())

    assert run(2, body) == [2, 2], "only the transposed one goes in and out of a copy"


def test_coalesced_and_functional_forms():
    def body(rank):
        world, pair = dist.group.WORLD, [values(one, 6) for one in range(2)]
        world.allreduce_coalesced(tensors := [pair[rank].clone(), pair[rank].clone(), pair[rank].long()]).wait()
        same(tensors, [sum(pair), sum(pair), sum(pair).long()])
        outputs = [[torch.empty(6), torch.empty(2)] for _ in pair]
        dist.all_gather_coalesced(outputs, [pair[rank], pair[rank][:2]])
        same(outputs, [[one, one[:2]] for one in pair])
        same(functional.all_gather_into_tensor_coalesced([pair[rank]] * 2, world)[1] + 0, torch.cat(pair))
        shards = functional.reduce_scatter_tensor_coalesced([pair[rank]] * 2, "sum", [0, 0], world)
        same(shards[1] + 0, sum(pair).chunk(2)[rank])
        exchanged = functional.all_to_all_single(pair[rank], None, None, world)
        same(exchanged + 0, torch.cat([one.chunk(2)[rank] for one in pair]))
        world.allreduce(tensor := pair[rank].clone(), ReduceOp.MAX).wait()
        same(tensor, torch.maximum(*pair))
        assert world.barrier().wait()

    run(2, body)


def test_objects():
    def body(rank):
        dist.all_gather_object(gathered := [None] * 3, {"rank": "x" * rank * 1000})
        assert gathered == [{"rank": "x" * one * 1000} for one in range(3)]
        dist.broadcast_object_list(objects := [rank, [rank] * rank], 2)
        assert objects == [2, [2, 2]]
        dist.gather_object(rank, gathered := [None] * 3 if rank == 1 else None, 1)
        assert rank != 1 or gathered == [0, 1, 2]
        dist.scatter_object_list(received := [None], ["a", "bb", "ccc"], 0)
        assert len(received[0]) == rank + 1

    run(3, body)


def test_sparse_sums():
    def entries(rank, dtype):
        dense = values(rank, 5, 4, 3, dtype=dtype) * (values(rank, 5, 4, 1) > 1) * rank
        return dense.to_sparse(2)

    def body(rank):
        for dtype in (torch.float32, torch.int8):
            [result] = dist.all_reduce(tensor := entries(rank, dtype), async_op=True).get_future().wait()
            same(result.to_dense(), sum(entries(one, dtype).to_dense() for one in range(3)))
            assert result is tensor and tensor.is_coalesced()
        with pytest.raises(Error, match=r"passed .*\[5, 4, 3\].*\[5, 4, 9\]|\[5, 4, 9\].*\[5, 4, 3\]"):
            dist.all_reduce(torch.zeros(5, 4, 9 if rank else 3).to_sparse(2))

    run(3, body)


@pytest.mark.parametrize("sparse", [False, True])
def test_an_integer_average_is_the_true_mean_rounded_toward_zero(sparse):
    def body(rank):
        for dtype in INTEGERS:
            low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
            columns = [[high] * 3, [low] * 3, [high, high, high - 1], [low, low, low + 1], [low, high, 0], [0, 0, high]]
            tensor = torch.tensor([column[rank] for column in columns], dtype=dtype)
            dist.all_reduce(tensor := tensor.to_sparse() if sparse else tensor, ReduceOp.AVG)
            assert tensor.to_dense().tolist() == [int(Fraction(sum(column), 3)) for column in columns]

    run(3, body)


def test_sparse_tensors_of_every_shape_and_type():
    def entries(rank, dtype, row):
        """Unsorted, with an index that comes twice, and with none at all on rank 0."""
        indices = torch.tensor([[3, 0, 3, rank], [1, 2, 1, 0]])[:, : 2 * rank]
        return torch.sparse_coo_tensor(indices, values(rank, 2 * rank, *row, dtype=dtype), (4, 3, *row))

    def body(rank):
        for dtype, row in itertools.product([*FLOATS, *INTEGERS, torch.complex64], [(), (2, 3), (0,)]):
            # `dist.all_reduce` would pass on another tensor in place of a complex one.
            dist.group.WORLD.allreduce([tensor := entries(rank, dtype, row)]).wait()
            same(tensor.to_dense(), sum(entries(one, dtype, row).to_dense() for one in range(3)))
        dist.all_reduce(tensor := entries(0, torch.float32, ()))
        assert tensor._nnz() == 0
        dist.all_reduce(tensor := torch.tensor(rank + 0.5).to_sparse(), ReduceOp.AVG)
        assert tensor.to_dense() == 1.5

    run(3, body)


@pytest.mark.parametrize("flushing", [[0], [0, 1]])
@pytest.mark.parametrize("sparse", [False, True])
def test_subnormals_are_kept_whichever_threads_flush_them(flushing, sparse):
    # So many that PyTorch would share the work among its threads.
    count = 70_000

    def body(rank, start):
        torch.set_num_threads(2)
        # Threads inherit the mode from the one that starts them.
        torch.set_flush_denormal(rank in flushing)
        start("ringway")
        for (dtype, bits), op, async_op in itertools.product(
            [(torch.float32, torch.int32), (torch.float64, torch.int64), (torch.bfloat16, torch.int16)],
            [ReduceOp.SUM, ReduceOp.AVG],
            [False, True],
        ):
            tensor = torch.full((count,), 2 + 4 * rank, dtype=bits).view(dtype)
            if sparse:
                tensor = torch.sparse_coo_tensor(torch.arange(count).view(1, -1), tensor, (count,))
            work = dist.all_reduce(tensor, op, async_op=async_op)
            assert not async_op or work.get_future().wait()
            found = (tensor.values() if sparse else tensor).view(bits)
            same(found, torch.full((count,), 8 if op == ReduceOp.SUM else 4, dtype=bits))
        return sys.float_info.min / 2 == 0

    assert run(2, body, None) == [rank in flushing for rank in range(2)], "each rank's own mode is as it set it"


@pytest.mark.parametrize("call", ["broadcast", "message"])
def test_types_of_one_byte_are_told_apart(call):
    names = ["uint8", "bool", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]

    def body(rank):
        def exchange(name, group):
            tensor = torch.ones(4, dtype=torch.uint8).view(getattr(torch, name))
            if call == "broadcast":
                # From PyTorch 2.16 on, dist.broadcast passes on an 8-bit float as uint8.
                (group or dist.group.WORLD).broadcast(tensor, 0).wait()
            else:
                (dist.recv if rank else dist.send)(tensor, 1 - rank, group)
            dist.barrier(group)

        for name in names:
            exchange(name, None)
        for pair in itertools.combinations(names, 2):
            with pytest.raises(Error) as failure:
                exchange(pair[rank], dist.new_group())
            assert failure.value.kind == "Mismatch"

    run(2, body)


def test_messages():
    def body(rank):
        after, before = (rank + 1) % 3, (rank - 1) % 3
        for form in (torch.clone, strided):
            sent, received = form(values(rank, 2_000_000)), form(torch.empty(2_000_000))
            operations = [dist.P2POp(dist.isend, sent, after), dist.P2POp(dist.irecv, received, before)]
            for work in dist.batch_isend_irecv(operations):
                work.wait()
            same(received, values(before, 2_000_000))
        if rank:
            dist.send(torch.tensor([rank]), 0, tag=-7)
        else:
            for _ in range(2):
                assert dist.recv(tensor := torch.tensor([0]), tag=-7) == tensor.item()

    run(3, body)


def test_refusals_name_their_cause_and_leave_the_group_whole():
    def freed(offset, left=0):
        tensor = torch.ones(8)[offset:]
        tensor.untyped_storage().resize_(left)
        return tensor

    def body(rank):
        one, world = torch.ones(4), dist.group.WORLD
        dist.all_reduce(one.clone())
        for cause, call in {
            "has no memory": lambda: dist.all_reduce(freed(0)),
            "storage has been freed": lambda: dist.all_reduce(freed(4)),
            "or shrunk": lambda: dist.all_reduce(freed(0, left=4)),
            "freed or": lambda: world.allreduce_coalesced([one, one.long(), freed(0)]),
            "cannot combine values of torch.float8": lambda: dist.all_reduce(one.to(torch.float8_e5m2)),
            "AVG cannot combine values of torch.bool": lambda: dist.all_reduce(one.bool(), ReduceOp.AVG),
            "float32": lambda: dist.all_reduce(one, ReduceOp.BAND, async_op=True),
            "only all_reduce takes a sparse one": lambda: world._get_backend(one.device).broadcast([one.to_sparse()]),
            "one for each of 2 ranks": lambda: dist.all_gather([one.clone()], one),
            "must be 2 times": lambda: dist.all_gather_into_tensor(torch.ones(9), one),
            "one type and device": lambda: dist.reduce_scatter_tensor(one.double(), torch.ones(8)),
            "cannot share evenly": lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3)),
            "outside a group of 2": lambda: world.send([one], -1, 0),
        }.items():
            with pytest.raises(Error, match=cause) as refusal:
                call()
            assert refusal.value.kind == "Argument"
        dist.all_reduce(one)
        same(one, torch.full((4,), 2.0))

    run(2, body)


@pytest.mark.parametrize("cause", ["no memory", "misaligned"])
def test_a_refusal_on_one_rank_does_not_pair_its_next_call_with_the_others_last(cause):
    def body(rank):
        if rank == 1:
            crooked = torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1)
            (freed := torch.ones(4)).untyped_storage().resize_(0)
            with pytest.raises(Error, match=cause):
                dist.all_reduce(crooked if cause == "misaligned" else freed)
        with pytest.raises(Error, match=cause):
            dist.all_reduce(torch.ones(4))

    run(2, body)


def test_results_of_functional_calls_are_not_taken_for_one_tensor():
    def body(rank):
        whole, own = (functional.all_reduce(torch.full((n,), n * 1.0), "sum", dist.group.WORLD) for n in (4, 2))
        dist.group.WORLD.all_gather_single(whole, own).wait()
        same(whole + 0, torch.full((4,), 4.0))

    run(2, body)
