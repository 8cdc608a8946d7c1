# A SkyPilot task that runs regraft on a spot machine, and resumes from a bucket if the machine is lost.
# Launch it from a folder that holds regraft.yaml, the documents and a wheel of regraft. See docs/machines.md.
#   sky jobs launch skypilot.yaml --env BUCKET=s3://my-bucket/run-1 --secret AWS_ACCESS_KEY_ID --secret AWS_SECRET_ACCESS_KEY
# This file has not yet run on a cloud.
name: regraft

resources:
  accelerators: L4:1  # The card that the config was made for.
  memory: 30+
  disk_size: 256  # In GB. It must hold the peak disk and the download that `regraft plan` predicts, and the packages.
  use_spot: true
  job_recovery:
    max_restarts_on_errors: 3  # Any exit status but 0, including 3 for unfinished. A lost machine does not count.

workdir: .

# A value that is null must be given at the launch, with --env or --secret.
envs:
  BUCKET: null

secrets:
  AWS_ACCESS_KEY_ID: null
  AWS_SECRET_ACCESS_KEY: null

# A wheel, because the checkout has symbolic links, which do not survive an upload through a bucket.
setup: |
  set -e
  export PATH="$HOME/.local/bin:$PATH"  # SkyPilot installs uv there.
  test -d ~/regraft-venv || uv venv --python 3.11 ~/regraft-venv
  wheel=$(ls ./regraft-*.whl)
  uv pip install --python ~/regraft-venv/bin/python "${wheel}[documents,s3]"

# Every machine runs the same command. On a new machine, regraft first fetches the run from the backup.
run: |
  source ~/regraft-venv/bin/activate
  regraft run regraft.yaml --set output_dir="$HOME/run" --set publish.backup="$BUCKET/backup" --set publish.to="$BUCKET/models"
