// Parses a Jenkinsfile without running it, and checks that the make targets it calls exist.
// Only a Jenkins controller can tell whether its directives and steps are valid.

def jenkinsfile = new File(args[0])
new GroovyShell().parse(jenkinsfile)

def targets = (jenkinsfile.text =~ /sh 'make ([\w-]+)/).collect { it[1] }
assert targets : "${jenkinsfile} calls no make target"
def missing = targets.findAll { ['make', '--dry-run', it].execute().waitFor() != 0 }
if (missing) {
    System.err.println "${jenkinsfile} calls make targets that do not exist: ${missing.join(', ')}"
    System.exit 1
}
println "${jenkinsfile} parses, and its make targets exist: ${targets.join(', ')}"
