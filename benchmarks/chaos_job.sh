# One job of benchmarks/chaos.py: KIND SECONDS. It keeps its own record, which the scheduler never sees.
record="records/$DUETTO_JOB_ID.$DUETTO_ATTEMPT.${DUETTO_RANK:-0}"
echo start >>"$record"

# Every process of the job inherits these locks, so a device stays locked while any of them lives.
hold() {
    flock --nonblock --conflict-exit-code 9 "$1" "$2"
    [ $? != 9 ] || echo "shared-$3" >>"$record"
}
descriptor=3
for device in $(IFS=,; for n in $CUDA_VISIBLE_DEVICES; do echo "gpu$n"; done; for n in $DUETTO_FPGAS; do echo "fpga$n"; done); do
    eval "exec $descriptor>>locks/$DUETTO_NODE.$device"
    case $DUETTO_GPU_SHARE in 0.*) mode=--shared ;; *) mode=--exclusive ;; esac
    hold $mode $descriptor "$device"
    descriptor=$((descriptor + 1))
done

case $1 in
detaches | overruns | cancelled) (setsid sh -c 'trap "" TERM; exec sleep 3600' &) ;;
esac
# Works in 30 steps, of which no two attempts may do any at once. It takes a while to save them after the signal.
resume() {
    saved="locks/job$DUETTO_JOB_ID.${DUETTO_RANK:-0}" done=0 stop=
    trap 'stop=yes; echo signalled >>"$record"' TERM
    exec 9>>"$saved.lock"
    flock --nonblock --conflict-exit-code 9 9
    [ $? != 9 ] || echo at-once >>"$record"
    [ -e "$saved" ] && read -r done <"$saved"
    while echo "$done 30" >"$DUETTO_PROGRESS"; [ "$done" -lt 30 ] && [ -z "$stop" ]; do
        sleep 0.1 && done=$((done + 1))
    done
    [ -z "$stop" ] || sleep 0.7
    echo "$done" >"$saved.$DUETTO_ATTEMPT" && mv "$saved.$DUETTO_ATTEMPT" "$saved"
    trap '' TERM
    [ "$done" = 30 ] || { echo saved >>"$record"; exit 0; }
}

case $1 in
resumes) resume ;;
overruns | cancelled) trap '' TERM; sleep 3600 ;;
*) sleep "$2" || exit ;;
esac
status=0
case $1.$DUETTO_ATTEMPT in fails.* | flaky.1) status=3 ;; esac
echo "exit-$status" >>"$record"
exit $status
