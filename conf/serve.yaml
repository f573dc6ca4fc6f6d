# `duetto serve` and `duetto up`. The reference of settings explains each one.
defaults:
  - topology: local
  - policy: dual
  - _self_

listen: 127.0.0.1
advertise: null
port: null
http_port: null
tls_cert: null
tls_key: null
tls_ca: null
insecure: false

run_as: service # whose Unix account runs a job: that of the `service`, or that of its `submitter`

ray_address: null
ray_port: null
ray_token_file: null

decision_deadline: 0.5s
calls_per_second: 5000
keep_for: 30d
keep_jobs: 1000000

rules:
  lanes: {}
node: {}

# Where jobs may send notifications. Each URL is in Apprise's form, and users never see it.
notifications:
  mail_url: null # the mail server, such as mailtos://smtp.example.org?from=duetto@example.org
  mail_domains: [] # that users may send mail to; the destination `mail` is the user's name at the first
  destinations: {} # NAME: {url: URL, users: [...]}; without `users`, everybody may use it

# Settings for client programs. The service only passes them on.
clients:
  slurm:
    resumable: false # treat jobs that have both --requeue and --signal as resumable
