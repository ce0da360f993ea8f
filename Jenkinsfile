// Each stage calls make targets in an image built from the Dockerfile. See docs/ci.md.
pipeline {
    agent none

    options {
        // Includes waiting for nodes and building the images.
        timeout(time: 5, unit: 'HOURS')
        buildDiscarder(logRotator(numToKeepStr: '50'))
    }

    stages {
        stage('Without a GPU') {
            agent {
                dockerfile {
                    label 'docker'
                    additionalBuildArgs '--target cpu'
                    // --init reaps the ranks that tests kill. Docker's default shared memory is 64 MB.
                    args '--init --shm-size=2g'
                }
            }
            stages {
                stage('Lint') {
                    options { timeout(time: 15, unit: 'MINUTES') }
                    steps {
                        // Workspaces are reused, and an earlier build's report must not count.
                        sh 'rm -rf reports'
                        sh 'make lint'
                    }
                }
                stage('CPU') {
                    options { timeout(time: 60, unit: 'MINUTES') }
                    steps { sh 'make test-cpu' }
                    post { always { junit 'reports/test-cpu.xml' } }
                }
                stage('Integration') {
                    options { timeout(time: 45, unit: 'MINUTES') }
                    steps { sh 'make test-integration' }
                    post { always { junit 'reports/test-integration.xml' } }
                }
                stage('Slow') {
                    options { timeout(time: 45, unit: 'MINUTES') }
                    steps { sh 'make test-slow' }
                    post { always { junit 'reports/test-slow.xml' } }
                }
                stage('Megatron') {
                    options { timeout(time: 60, unit: 'MINUTES') }
                    steps { sh 'make test-megatron' }
                    post { always { junit 'reports/test-megatron.xml' } }
                }
                stage('XLA') {
                    options { timeout(time: 45, unit: 'MINUTES') }
                    steps { sh 'make test-xla' }
                    post { always { junit 'reports/test-xla.xml' } }
                }
            }
        }

        stage('2 GPUs') {
            agent {
                dockerfile {
                    label 'docker && 2gpu'
                    additionalBuildArgs '--target gpu'
                    // NCCL needs shared and pinned memory.
                    args '--init --gpus 2 --shm-size=8g --ulimit memlock=-1 --ulimit stack=67108864'
                }
            }
            environment {
                // With fewer GPUs, pytest fails instead of skipping.
                FP8_DISTOPT_REQUIRE_GPUS = '2'
            }
            steps {
                // As a stage option, this limit would also count the wait for a node and the image's build.
                timeout(time: 45, unit: 'MINUTES') {
                    sh 'rm -rf reports'
                    sh 'make doctor'
                    sh 'make test-gpu'
                    sh 'make bench'
                }
            }
            post { always { junit 'reports/test-gpu.xml' } }
        }
    }
}
