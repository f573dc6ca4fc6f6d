#!/bin/sh
# A shell script that can be stopped and resumed. It adds up the squares from 1 to TOTAL, slowly.
#
#     duetto submit --resumable -- sh count.sh checkpoint.txt 100
checkpoint=$1 total=${2:-100} done=0 sum=0 stop=
[ -e "$checkpoint" ] && read -r done sum <"$checkpoint"
trap 'stop=yes' TERM

while [ "$done" -lt "$total" ] && [ -z "$stop" ]; do
    sleep 0.05 || continue # This stands for the work. It gets the signal too, so an interrupted step does not count.
    done=$((done + 1))
    sum=$((sum + done * done))
    echo "$done $total" >"${DUETTO_PROGRESS:-/dev/null}"
done

echo "$done $sum" >"$checkpoint.new" && mv "$checkpoint.new" "$checkpoint"
[ "$done" -lt "$total" ] || echo "the squares sum to $sum"
