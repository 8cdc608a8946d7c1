# `regraft up` registers these. By hand:
#   prefect work-pool create regraft --type process
#   prefect --no-prompt deploy --all
name: regraft
pull: []  # The flows are imported from the installed package.

# None has a concurrency limit: with one, a restart of the server crashes the run. Locks under ROOT prevent overlap.
deployments:
  - name: default
    entrypoint: regraft.flows.pipeline:pipeline
    work_pool: {name: regraft}
  - name: default
    entrypoint: regraft.flows.train:train
    work_pool: {name: regraft}
  - name: default
    entrypoint: regraft.flows.merge:merge
    work_pool: {name: regraft}
  - name: default
    entrypoint: regraft.flows.tune:tune
    work_pool: {name: regraft}
  - name: scheduled
    description: Merges whatever is new. `regraft schedule` gives it one schedule for each root.
    entrypoint: regraft.flows.merge:merge
    work_pool: {name: regraft}
    parameters: {scheduled: true}
    schedules:
      - {cron: "*/10 * * * *", active: false}
