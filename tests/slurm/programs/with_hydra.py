"""An ordinary program for Hydra."""

import os
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig


@hydra.main(version_base=None)
def main(config):
    where = f"as task {os.environ['SLURM_ARRAY_TASK_ID']} on {os.environ['SLURMD_NODENAME']}"
    Path(HydraConfig.get().runtime.output_dir, "result").write_text(f"rate {config.rate} {where}")


if __name__ == "__main__":
    main()
