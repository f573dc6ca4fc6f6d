"""Compares the rows of shape_index.py's table with one machine. It is compiled because it runs after every event."""


def flag_rows_with_room(
    unsigned char[::1] flags,
    const unsigned char[::1] among,
    const long long[:, ::1] needs,
    const long long[::1] families,
    const unsigned char[:, ::1] suits,
    machine,
):
    """Set the flag of each row that is `among` these and has room on the machine. Returns whether there was one.

    `needs` holds each row's amount of its main device, its CPUs, its memory and its GPU memory.
    """
    room = machine.free
    cdef long long cpus = room.cpus, memory = room.memory, largest, gpu_memory
    cdef int site, row
    cdef bint found = False, is_gpu
    for pool in machine.pools if machine.open else ():
        site, largest, is_gpu = pool.index, room.largest[pool.position], pool.kind == "gpu"
        gpu_memory = pool.memory * min(largest, 1000) // 1000
        for row in range(len(flags) if largest else 0):
            if not among[row] or needs[0, row] > largest or needs[1, row] > cpus or needs[2, row] > memory:
                continue
            if not (is_gpu and needs[3, row] > gpu_memory) and suits[site >> 3, families[row]] >> (site & 7) & 1:
                flags[row] = found = True
    return found
