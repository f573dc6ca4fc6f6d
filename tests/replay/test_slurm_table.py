import pytest

from duetto.platform.core.jobs import Request

GIB = 1024**3
PER_CPU = 2**63
TABLE = f"""\
id_job,id_array_job,id_array_task,id_user,kill_requid,nodes_alloc,cpus_req,derived_ec,exit_code,flags,mem_req,priority,state,timelimit,time_submit,time_eligible,time_start,time_end,time_suspended,partition
7,0,4294967294,501,0,2,8,0,0,4,2048,9,3,90,1700000000,1700000000,1700000020,1700000620,100,batch
8,0,4294967294,502,0,1,4,0,0,4,{PER_CPU + 1024},9,1024,4294967295,1700000010,1700000040,1700000050,1700000060,0,batch
9,0,4294967294,502,0,0,4,0,0,4,1024,9,4,5,1700000020,1700000020,0,1700000030,0,batch
10,0,4294967294,502,0,1,4,0,0,4,1024,9,1,5,1700000030,1700000030,1700000031,0,0,batch
"""
WITH_TRES = """\
id_job,time_submit,time_start,time_end,nodelist,tres_alloc,het_job_id,het_job_offset
1,1700000000,1700000000,1700000060,"['a', 'b']","1=8,2=4096,4=2,5=8,1002=4",0,4294967294
2,1700000000,1700000000,1700000060,c[1-2],"1=2,4=2",2,0
3,1700000000,1700000000,1700000060,d,"1=1,4=1",2,1
"""


@pytest.mark.parametrize("separator", [",", "\t"])
def test_the_job_table_is_decoded(read, separator):
    log = read(TABLE.replace(",", separator))
    first, requeued = log.jobs()
    assert (log.format, first.id, first.runtime, first.job.limit, first.job.user) == ("slurm-db", "7", 500, 5400, "501")
    assert first.job.request == Request(nodes=2, millicpus=4000, memory=2 * GIB)
    assert (requeued.job.submitted, requeued.job.limit) == (40, None)
    assert requeued.job.request == Request(millicpus=4000, memory=4 * GIB)
    assert log.skipped == {"never started": (1, "line 4"), "still running": (1, "line 5")}


def test_resources_with_the_sites_own_numbers_are_asked_about(read, refusal):
    assert "name those that are GPUs, as in 'trace.gpu_tres=[1002]'" in refusal(WITH_TRES)
    log = read(WITH_TRES, gpu_tres=(1001, 1002))
    assert [entry.job.request for entry in log.jobs()] == [Request(2, 4000, 2 * GIB, 2000), Request(3, 1000)]
    assert log.table["hosts"].to_list() == ["a, b", "c[1-2],d"]
    assert read(WITH_TRES, gpu_tres=()).jobs()[0].job.request.milligpus == 0


def test_a_wrong_value_is_refused_under_its_own_column(refusal):
    assert "line 2, time_end: 'soon'" in refusal(TABLE.replace("1700000620", "soon"))
    assert "line 3, mem_req: '9.22E+18' is not plain digits" in refusal(TABLE.replace(str(PER_CPU + 1024), "9.22E+18"))


def test_times_in_milliseconds_need_their_unit(read, refusal):
    content = "id_job,time_submit,time_start,time_end\n1,1700000000000,1700000000000,1700000060000\n"
    assert "trace.time_unit=ms" in refusal(content)
    assert read(content, time_unit="ms").jobs()[0].runtime == 60
