;;; Completes, then rewrites, in example.py as a user of Eglot would, and saves it.  -*- lexical-binding: t -*-

(package-initialize)
(load (expand-file-name "init.el"))
(setq debug-on-error nil
      eglot-confirm-server-initiated-edits nil)
(require 'eglot)

(defun wait-until (condition)
  (let ((deadline (+ (float-time) 100)))
    (while (not (funcall condition))
      (when (> (float-time) deadline)
        (message "Gave up waiting, with this text:\n%s" (buffer-string))
        (kill-emacs 1))
      (accept-process-output nil 0.05))))

(setq-default eglot-workspace-configuration '(:tokend (:rewrites (:Rename "rename the function to plus"))))
(find-file "example.py")
(let ((eglot-sync-connect t) (eglot-connect-timeout 120))
  (call-interactively #'eglot))

(goto-char (point-max))
(insert "    ret")
(wait-until (lambda () (ignore-errors (completion-at-point)) (not (looking-back "ret" nil))))

(let ((tick (buffer-chars-modified-tick))
      (last-nonmenu-event ?x) ; as after a key, so that Eglot asks in the minibuffer
      (completing-read-function (lambda (_prompt titles &rest _) (car (all-completions "Rename" titles)))))
  (with-demoted-errors "%S" ; on a slow machine Eglot stops waiting, and the edit comes later
    (eglot-code-actions (line-beginning-position 0) (point) nil t))
  (wait-until (lambda () (/= tick (buffer-chars-modified-tick)))))
(save-buffer)
