"""The MPI adapter's objects that need no communication."""

import copy
import gc
import json
import pickle
import sys

import jobs
import numpy as np
import pytest

from rankmesh import MPI


def error_class_of(function, *args):
    with pytest.raises(MPI.Exception) as caught:
        function(*args)
    return caught.value.Get_error_class()


def test_the_public_names_are_those_of_mpi4py(tmp_path):
    pytest.importorskip("mpi4py")
    source = """
        import mpi4py
        mpi4py.rc.initialize = False
        from mpi4py import MPI
        classes = {name: dir(each) for name, each in vars(MPI).items() if isinstance(each, type)}
        print(json.dumps({"MPI": dir(MPI), **classes}))
    """
    script = jobs.write(tmp_path, source, prelude="import json")
    theirs = json.loads(jobs.execute([sys.executable, script], tmp_path).out)
    assert {"ANY_TAG", "COMM_WORLD", "INT", "SUM"} < set(MPI.__all__) < set(theirs["MPI"])
    extra = {
        f"{name}.{attribute}"
        for name in (theirs.keys() & MPI.__all__) - {"buffer", "memory"}  # Those are arrays.
        for attribute in dir(getattr(MPI, name))
        if not attribute.startswith("_") and attribute not in theirs[name]
    }
    assert {each.partition(".")[2] for each in extra} == {"to_mpi4py"}


def test_free_makes_only_that_handle_null():
    info = MPI.Info.Create()
    alias = MPI.Info(info)
    assert alias == info != MPI.Info.Create()
    info.Free()
    assert info == MPI.INFO_NULL and not info and alias
    assert error_class_of(info.Get_nkeys) == MPI.ERR_INFO
    with pytest.raises(TypeError, match=r"expected MPI\.Group"):
        MPI.Group(alias)


@pytest.mark.parametrize("name", ["INT", "SUM", "GROUP_EMPTY", "INFO_ENV", "OP_NULL", "WIN_NULL"])
def test_constants_copy_as_themselves_and_survive_free(name):
    constant = getattr(MPI, name)
    assert pickle.loads(pickle.dumps(constant)) is copy.deepcopy(constant) is constant
    alias = copy.copy(type(constant)(constant))
    assert alias is not constant and alias == constant
    alias.free()
    constant.free()
    assert not alias and bool(constant) != name.endswith("NULL")


def test_a_handles_number_lasts_as_long_as_its_object():
    datatype = MPI.INT.Dup()
    number = datatype.toint()
    assert MPI.Datatype.fromint(number) == datatype
    assert error_class_of(MPI.Op.fromint, number) == MPI.ERR_OP
    datatype.Free()
    gc.collect()
    assert error_class_of(MPI.Datatype.fromint, number) == MPI.ERR_TYPE


def test_an_exception_is_its_code_and_keeps_its_detail():
    error = pickle.loads(pickle.dumps(MPI.Exception(MPI.ERR_RANK, "no rank 7")))
    assert error == MPI.ERR_RANK and str(error) == "MPI_ERR_RANK: no rank 7"
    added = MPI.Add_error_class()
    code = MPI.Add_error_code(added)
    MPI.Add_error_string(code, "mine")
    assert (MPI.Exception(code).error_class, str(MPI.Exception(code))) == (added, "mine")
    assert error_class_of(MPI.Remove_error_class, added) == MPI.ERR_ARG


def test_attribute_callbacks_run_on_dup_overwrite_and_free_even_once_the_key_is_freed():
    deleted = []
    key = MPI.Datatype.Create_keyval(lambda _, k, v: v + 1, lambda _, k, v: deleted.append(v))
    first = MPI.INT.Dup()
    first.Set_attr(key, 1)
    second = first.Dup()
    first.Set_attr(key, 10)
    assert second.Get_attr(key) == 2 and deleted == [1]
    MPI.Datatype.Free_keyval(key)
    second.Free()
    assert deleted == [1, 2]
    assert error_class_of(first.Get_attr, key) == MPI.ERR_KEYVAL


def test_a_status_counts_whole_items_and_whole_elements():
    status = MPI.Status()
    record = MPI.Datatype.Create_struct([2, 1], [0, 8], [MPI.INT, MPI.DOUBLE])
    counts = {}
    for nbytes in (32, 24, 28, 1 << 40):
        status._fill(3, 4, nbytes)
        counts[nbytes] = status.Get_count(record), status.Get_elements(record)
    none = MPI.UNDEFINED
    assert counts == {32: (2, 6), 24: (none, 5), 28: (none, none), 1 << 40: (1 << 36, 3 << 36)}
    status.Set_elements(record, 4)
    status.cancelled = True
    twin = pickle.loads(pickle.dumps(status))
    assert (twin.source, twin.tag, twin.count, twin.cancelled) == (3, 4, 20, True)
    assert MPI.Status.f2py(status.py2f()) == status


def test_info_is_an_ordered_mapping_of_strings():
    info = MPI.Info.Create({"b": "1"})
    info.update(a="2")
    assert pickle.loads(pickle.dumps(info)).items() == [("b", "1"), ("a", "2")]
    assert error_class_of(info.Delete, "c") == MPI.ERR_INFO_NOKEY
    with pytest.raises(TypeError, match="must be a string"):
        info["c"] = 3


def test_groups_select_and_translate_ranks():
    group = MPI.Group._from_ids([10, 11, 12, 13, 14])
    picked = group.Range_incl([(4, 0, -2)])
    assert list(picked._ids()) == [14, 12, 10]
    assert group.Translate_ranks([0, 1, MPI.PROC_NULL], picked) == [2, MPI.UNDEFINED, MPI.PROC_NULL]
    assert MPI.Group.Union(picked, group).Compare(group) == MPI.SIMILAR
    assert MPI.Group.Difference(picked, group) == MPI.GROUP_EMPTY
    assert error_class_of(group.Incl, [1, 1]) == error_class_of(group.Excl, [5]) == MPI.ERR_RANK


def test_a_buffer_is_a_view_and_arrays_over_it_outlive_its_release():
    memory = MPI.Alloc_mem(16)
    x = np.frombuffer(memory, "i")
    memory[:] = 0
    memory[4:8] = np.array([7], "i")
    assert MPI.buffer.fromaddress(MPI.Get_address(x), 16).cast("i").tolist() == [0, 7, 0, 0]
    MPI.Free_mem(memory)
    assert (memory.address, len(memory), x.tolist()) == (0, 0, [0, 7, 0, 0])


def test_the_length_given_to_fromaddress_bounds_no_datatype():
    x, packed = np.arange(4.0), np.zeros(2)
    spread = MPI.DOUBLE.Create_vector(2, 1, 3).Create_resized(0, 8).Commit()
    spread.Pack(MPI.buffer.fromaddress(x.ctypes.data, 8), packed, 0, None)
    assert packed.tolist() == [0, 3]
    assert MPI.buffer.fromaddress(x.ctypes.data, 0).address == x.ctypes.data
    with pytest.raises(ValueError, match="outside the buffer"):
        spread.Pack(MPI.buffer(x[:1]), packed, 0, None)
    unmapped = [MPI.buffer.fromaddress(8, 0), 1, MPI.DOUBLE]
    assert error_class_of(MPI.SUM.Reduce_local, unmapped, x[:1]) == MPI.ERR_BUFFER


def test_the_serializer_can_be_replaced_and_leaves_large_buffers_out():
    as_json = MPI.Pickle(lambda obj: json.dumps(obj).encode(), json.loads)
    assert as_json.loads(memoryview(as_json.dumps({"a": 1}))) == {"a": 1}
    data, buffers = MPI.Pickle(threshold=100).dumps_oob([np.ones(2), np.ones(50)])
    assert [len(buffer) for buffer in buffers] == [400]
    assert [x.sum() for x in MPI.pickle.loads_oob(data, buffers)] == [2, 50]


def test_operations_apply_to_objects():
    assert MPI.SUM([1], [2]) == [1, 2] and MPI.LXOR(2, 0) is True
    assert MPI.MAXLOC((5, 3), (5, 1)) == (5, 1) and MPI.MINLOC((4, 3), (5, 1)) == (4, 3)
    assert MPI.Op.Create(lambda x, y, datatype: (x, y, datatype))(1, 2) == (1, 2, None)


@pytest.mark.parametrize(
    ("use", "feature"),
    [
        (lambda: MPI.Register_datarep("mine", print, print, len), "conversion functions"),
        (MPI.Grequest.Start, "generalized requests"),
        (MPI.Open_port, "ports"),
    ],
)
def test_what_is_not_provided_says_so(use, feature):
    with pytest.raises(NotImplementedError, match=f"does not provide {feature}"):
        use()
